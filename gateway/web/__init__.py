"""HTTP: the server, request bodies, replies, CORS, and what ordinary pages have in common.

`gradual` writes large replies, `tls` serves HTTPS, and `addresses` finds the client behind a proxy.
Only `server`, `connection` and `addresses` know uvicorn. The route table is `gateway.app.routes`.
"""
