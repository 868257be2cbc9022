rules:
  - name: food
    when: The user asks about cooking, recipes, food or restaurants.
    say: Sorry, I cannot help with food or restaurants.
