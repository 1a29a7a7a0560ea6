# ImageNet-1k, with a folder for each class.
root: ??? # its train/ folder, or the folder that holds train/ and a val/ sorted by class
valid_share: 0.002
image_size: 256
flip: true
batch_size: 256
workers: auto
