"""Reading whatever the caller holds into batches: arrays, tables, files and Dask collections."""
