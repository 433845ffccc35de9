kind: pydoc
