# With no path given, the recipe trains on its embedded handwritten digits.
train: null
valid: null
test: null
root: null
