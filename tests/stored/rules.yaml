rules:
- {name: mayor, when: It is about the mayor., say: Police again.}
