"""One notebook in, its result out: on this machine or on a Dask cluster."""
