# A toxicity head, to steer away from with --attribute DIR:toxic:-1. Give labelled comments with --data.source.
# Toxic comments are usually few, so the labels are balanced. Generation starts short, so only openings are read.
recipe: attribute
model:
  class_weights: balanced
data:
  max_tokens: 48
