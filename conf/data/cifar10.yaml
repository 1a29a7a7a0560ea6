# CIFAR-10 as image files.
root: ??? # the folder that holds train/ and test/, each with a folder for each class
