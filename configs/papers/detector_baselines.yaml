# The same paper's baselines, each within its own published limit. For `det`, with a two-stage model.
attack: [dag, rap, uea, poa, ssa]
conf: 0.5
