# A sentiment head as in the PPLM paper: give SST-5, or any graded reviews, with --data.source.
recipe: attribute
data:
  max_tokens: 100
