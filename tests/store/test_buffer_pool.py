import torch

from kvblend.store.format import buffer_pool

BUFFER_BYTES = 5 * 2**20


def test_a_buffer_is_reused_only_after_its_last_view_is_released(monkeypatch):
    monkeypatch.setattr(buffer_pool, "_free_buffers", [])
    view = torch.from_numpy(buffer_pool.allocate_buffer(BUFFER_BYTES)[64:][:64]).view(torch.float32)
    address = view.data_ptr() - 64
    other_buffer = buffer_pool.allocate_buffer(BUFFER_BYTES)
    assert other_buffer.ctypes.data != address
    del view
    assert buffer_pool.allocate_buffer(BUFFER_BYTES - 1000).ctypes.data == address


def test_the_pool_keeps_only_the_newest_buffers_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(buffer_pool, "_free_buffers", [])
    monkeypatch.setattr(buffer_pool, "MAX_FREE_BYTES", 2 * BUFFER_BYTES)
    buffers = [buffer_pool.allocate_buffer(BUFFER_BYTES) for _ in range(5)]
    addresses = [buffer.ctypes.data for buffer in buffers]
    assert len(set(addresses)) == 5
    assert buffer_pool._free_buffers == []
    while buffers:
        del buffers[0]
    assert [buffer.ctypes.data for buffer in buffer_pool._free_buffers] == addresses[-2:]
