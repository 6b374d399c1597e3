#!/usr/bin/env bash
# Two vLLM replicas share one Redis: documents stored through the first are reused by the second.
#
# usage: examples/two_replicas.sh [MODEL [ARGUMENTS OF vllm serve]]
# It needs redis-server, curl, and an active environment with kvblend[vllm,redis] and openai.
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
shift || true
script_directory=$(dirname "$0")
corpus=${CORPUS:-$script_directory/corpus}
first_port=${FIRST_PORT:-8001} second_port=${SECOND_PORT:-8002} redis_port=${REDIS_PORT:-6380}
log_directory=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null || true; wait' EXIT

redis-server --bind 127.0.0.1 --port "$redis_port" --save '' --dir "$log_directory" \
    > "$log_directory/$redis_port.log" &

# The replicas need the same weights and dtype, and nothing else in common but this address.
connector='{"kv_connector": "KVBlendConnector", "kv_role": "kv_both",
  "kv_connector_extra_config": {"redis_url": "redis://127.0.0.1:'$redis_port'"}}'
declare -a pids  # by port
for port in "$first_port" "$second_port"; do
    # The limits on memory let both fit on one GPU, or on a laptop.
    vllm serve "$model" --host 127.0.0.1 --port "$port" --kv-transfer-config "$connector" \
        --kv-cache-memory-bytes 500M --gpu-memory-utilization 0.1 --max-model-len 4096 \
        --enforce-eager "$@" > "$log_directory/$port.log" 2>&1 &
    pids[port]=$!
done

echo "Starting two replicas; their logs are in $log_directory"
for port in "$first_port" "$second_port"; do
    until curl --silent --fail --noproxy '*' "http://127.0.0.1:$port/health"; do
        kill -0 "${pids[port]}" 2> /dev/null || { tail "$log_directory/$port.log" >&2; exit 1; }
        sleep 1
    done
done

echo "Storing the corpus through the first replica"
kvblend warm "$corpus" --url "http://127.0.0.1:$first_port"
sleep 2  # a replica polls for new documents in the background

echo "Querying the second replica, which did not store it"
python "$script_directory/rag_client.py" "What is the name of the ferry?" \
    --corpus "$corpus" --url "http://127.0.0.1:$second_port"
