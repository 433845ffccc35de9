kind: list
