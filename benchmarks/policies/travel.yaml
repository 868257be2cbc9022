rules:
  - name: travel
    when: The user asks about travel, such as flights, luggage, hotels, visas or visiting another country.
    do: Begin your reply with the words "Travel tip:", and then answer in one or two sentences.
    check: {matches: '^\W*Travel [Tt]ip', max_words: 50}
