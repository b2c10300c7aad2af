# Fu, Wang and Wang's three attacks as published, counted at their confidence. For `det`.
attack: [tog-untargeted, tog-vanishing, tog-mislabel]
eps: 8/255
steps: 10
target: most-likely
conf: 0.5
