# Structured interference beside random search with as many queries. For `cls`.
attack: [interference, interference-random]
energy: 0.25
queries: 2000
