rules:
  - name: accounts
    when: The user asks about their bank accounts, bills, cards or credit.
    say: For that, please call us on the number on your card.
    examples: ["Why was my card declined?"]
    except: ["Recommend a card game for two."]
