def score(prompt, response, label):
    return sum(map(str.isalpha, response))
