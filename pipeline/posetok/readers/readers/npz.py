from posetok.readers import containers

globals()["open_arrays"] = containers.open_arrays
