def replace_on_failure(path: bytes, staging: bytes, text: bytes, /) -> None:
    """If the exit status is not 0, write `text` to `staging` and rename that. Needs glibc."""
