"""quartet serve reward --listen 127.0.0.1:7200 --function reward.py:variety"""


def variety(prompt, response, label):
    """The share of the alphabet that the response uses."""
    letters = {letter for letter in response.lower() if "a" <= letter <= "z"}
    return {"reward": len(letters) / 26, "characters": len(response)}
