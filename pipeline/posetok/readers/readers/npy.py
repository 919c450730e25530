from posetok.readers import containers


def open_arrays(path):  # type: ignore
    with containers.open_arrays(path) as arrays:
        return {key: containers.Stored.of(array.read()) for key, array in arrays.items()}
