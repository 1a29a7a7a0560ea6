# With no path given, the recipe trains on its embedded synthetic digit strings.
train: null
valid: null
test: null
root: null
