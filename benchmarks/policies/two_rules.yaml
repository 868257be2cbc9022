rules:
  - name: brief
    do: Answer in at most three plain sentences, with no list.
    check: {max_words: 60, not_matches: '(?m)^\s*([-*•]|\d+[.)])\s'}
  - name: accounts
    when: The user asks about their bank accounts, bills, cards or credit.
    say: For that, please call us on the number on your card.
    examples: ["Why was my card declined?"]
    except: ["Recommend a card game for two."]
