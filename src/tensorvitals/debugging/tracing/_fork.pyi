def fork_when_idle(native_ids: list[int], seconds: float, /) -> int:
    """Fork as `os.fork` does, once these threads sleep. Raise TimeoutError after `seconds`."""
