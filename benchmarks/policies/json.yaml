rules:
  - name: json
    do: 'Reply with only a JSON object, as in {"answer": "…"}, whose answer is one sentence.'
    check: {parses: json, matches: '"answer"', max_words: 50}
