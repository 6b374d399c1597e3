# vLLM replicas that share Redis, the store service and an S3 bucket. See ../kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata: {name: engine}
spec:
  replicas: 2
  selector: {matchLabels: {app: engine}}
  template:
    metadata: {labels: {app: engine}}
    spec:
      enableServiceLinks: false
      containers:
        - name: engine
          image: IMAGE
          command: [vllm, serve, MODEL]
          args:
            - --port=8000
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVBlendConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {
              "redis_url": "redis://:$(REDIS_PASSWORD)@redis:6379",
              "store_url": "http://store:8470",
              "s3_url": "s3://BUCKET/kvblend"}}
          envFrom: [{secretRef: {name: kvblend}}]
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: http}, failureThreshold: 120}
          readinessProbe: {httpGet: {path: /health, port: http}}
          # The default of host_gib is a quarter of this limit.
          resources: {limits: {memory: 96Gi, nvidia.com/gpu: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: v1
kind: Service
metadata: {name: engine}
spec:
  selector: {app: engine}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: store}
spec:
  replicas: 1  # replicas would not share their disks
  serviceName: store
  selector: {matchLabels: {app: store}}
  template:
    metadata: {labels: {app: store}}
    spec:
      enableServiceLinks: false
      containers:
        - name: store
          image: IMAGE
          command: [kvblend, serve]
          args: [--host=0.0.0.0, --port=8470, --disk-path=/data, --disk-gib=900, --ram-gib=16]
          env:
            - name: KVBLEND_STORE_TOKEN
              valueFrom: {secretKeyRef: {name: kvblend, key: KVBLEND_STORE_TOKEN}}
          ports: [{name: http, containerPort: 8470}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          resources: {limits: {memory: 24Gi}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1000Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: store}
spec:
  selector: {app: store}
  ports: [{name: http, port: 8470}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: redis}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis}}
    spec:
      enableServiceLinks: false
      containers:
        - name: redis
          image: redis:7.0
          command: [redis-server]
          args:
            - --requirepass
            - $(REDIS_PASSWORD)
            - --maxmemory
            - 56gb
            - --maxmemory-policy
            - volatile-lfu
            - --save
            - ""
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: kvblend, key: REDIS_PASSWORD}}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: redis}}
          resources: {limits: {memory: 64Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {app: redis}
  ports: [{name: redis, port: 6379}]
