# A sentiment head as in the PPLM paper: give SST-5, or any graded reviews, with --data.source.
# The strong decay costs no accuracy, and steering would chase the noise in a head that had less.
recipe: attribute
model:
  weight_decay: 10.0
data:
  max_tokens: 100
