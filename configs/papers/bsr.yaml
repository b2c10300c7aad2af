# BSR and its ablations on photographs. For `cls`, with --victim.
attack: [mi-fgsm, dim, bsr-shuffle, bsr-rotate, bsr, bsr+tim+dim]
eps: 16/255
