"""Sentences of many kinds. The shortest are the hardest to keep accurate."""

import re
import unicodedata

SENTENCES = [
    "A cat is sleeping on the sofa.",
    "Hello",
    "No.",
    "?",
    "42",
    "the",
    "How do I reset my password?",
    "cheap flights london to new york",
    "The compiler fuses loops, and then chooses a schedule for each kernel.",
    "Shares fell 3.7% on Tuesday after the bank cut its forecast for 2025.",
    "Take two tablets of 500 mg every six hours, and never more than eight a day.",
    "def add(a, b): return a + b",
    "SELECT name FROM users WHERE age > 21 ORDER BY name;",
    "Wo ist der nächste Bahnhof, bitte?",
    "Je voudrais un café et deux croissants.",
    "今日はいい天気ですね。",
    "lol that was sooo good!!! can't wait 4 the next one :)",
    "WARNING: DO NOT OPEN THE COVER WHILE THE MOTOR IS RUNNING",
    "I hated this film. The plot made no sense, and the acting was worse.",
    "Mitochondria make most of a cell's adenosine triphosphate by oxidative phosphorylation.",
    "The tenant shall indemnify the landlord against all claims that arise from such use.",
    "Thank you very much!",
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10",
    "Paris is the capital of France.",
    "The river rose through the night. By morning the lower fields were under water, the road to "
    "the village was closed, and the farmers had moved their sheep to the hill behind the church. "
    "Nobody could remember a wetter spring, though the oldest of them spoke of a flood in which "
    "the bridge had been carried away. When the rain stopped at last, they walked down together "
    "to see what was left of the fences, and began to count what the repairs would cost.",
    "Yes.",
    "Thanks!",
    "OK",
    "Good morning.",
    "I love you.",
    "Why?",
    "Hello, world!",
    "Hi!",
    "Stop.",
    "It is raining.",
    "That is a happy person",
    "This is an example sentence",
    "Each sentence is converted",
    "Sorry.",
    "Thank you.",
    "I agree.",
    "Goodbye!",
    "What?",
    "The end.",
    "A man is eating food.",
]


def word_pieces(sentence, vocabulary):
    """BERT's tokens: each word is cut into the longest pieces that the vocabulary has."""
    letters = unicodedata.normalize("NFD", sentence.lower())
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    yield "[CLS]"
    for word in re.findall(r"[a-z0-9]+|\S", plain):
        mark = ""
        while word:
            end = max((n for n in range(len(word) + 1) if mark + word[:n] in vocabulary), default=0)
            yield mark + word[:end] if end else "[UNK]"
            mark, word = "##", word[end or len(word) :]
    yield "[SEP]"
