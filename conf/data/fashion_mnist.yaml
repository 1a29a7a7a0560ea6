# Fashion-MNIST as IDX files.
root: /usr/share/datasets/fashion-mnist # from the Debian package dataset-fashion-mnist
valid_share: 0.02
