"""This package lets a folder be an fsspec URL, such as `s3://bucket/run`.

A *place* is a file or a folder: a `Path` if it is local, and a `Url` if it is in a *store*. `Url` has those methods of
`Path` that zcompile uses, so most code takes either.
"""
