def families(device: object) -> tuple[()]:
    return ()
