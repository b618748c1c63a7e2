"""Times the features that a company uses, each small and large, and what each does to another tenant.

`site` starts a gateway with people who sign in, `timing` times one step, and `neighbour` is the other tenant.
`tools` makes the company's backends. Each of the other modules has the rows of some features.
"""
