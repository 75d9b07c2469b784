"""The benchmarks' readers of free text."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from quartet.graders import ifeval
from quartet.graders.rouge import rouge
from quartet_coordinator.evaluation.suites.gsm8k import final_number
from quartet_coordinator.evaluation.suites.pairwise import read_verdict

# For each kind of instruction: its arguments, a response that follows it, and one that does not.
CASES = {
    "change_case:capital_word_frequency": (
        {"capital_relation": "at least", "capital_frequency": 2},
        "SO very GOOD.",
        "SO Very good.",
    ),
    "change_case:english_capital": ({}, "THIS IS WRITTEN IN THE ENGLISH WAY", "This is English"),
    "change_case:english_lowercase": ({}, "this is written in english", "das ist auch nicht schön"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, " say hi. Hi", "Hi. Say hi."),
    "combination:two_responses": ({}, "a\n******\nb", "a\n******\na"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a] [b"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye\np. s. x", "Bye\nPxSx"),
    "detectable_format:constrained_response": ({}, "So. My answer is no.", "My answer is not"),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{a: 1}"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2},
        "Part 1 a Part 2 b",
        "Part 1 a Part b",
    ),
    "detectable_format:number_bullet_lists": (
        {"num_bullets": 2},
        "* a\n - b\n**c**",
        "* a\n* b\n* c",
    ),
    "detectable_format:number_highlighted_sections": (
        {"num_highlights": 2},
        "*a* **b**",
        "*a* * *",
    ),
    "detectable_format:title": ({}, "<<a>>", "<< >>"),
    "keywords:existence": ({"keywords": ["c++", "b"]}, "C++ b", "cc b"),
    "keywords:forbidden_words": ({"forbidden_words": ["rock"]}, "rocket", "a Rock."),
    "keywords:frequency": ({"relation": "less than", "keyword": "a", "frequency": 2}, "a", "a A"),
    "keywords:letter_frequency": (
        {"let_relation": "at least", "letter": "#", "let_frequency": 2},
        "#a #b",
        "#a",
    ),
    "language:response_language": ({"language": "de"}, "Das ist ein schöner Tag", "That is a day"),
    "length_constraints:nth_paragraph_first_word": (
        {"first_word": "so", "num_paragraphs": 2, "nth_paragraph": 2},
        'a\n\n"So, b',
        "So a\n\nb",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a *** *** b"),
    "length_constraints:number_sentences": (
        {"relation": "less than", "num_sentences": 3},
        "Dr. No came. He left.",
        "One. Two! Three?",
    ),
    "length_constraints:number_words": ({"relation": "at least", "num_words": 3}, "a b c", "a - b"),
    "punctuation:no_comma": ({}, "a b", "a, b"),
    "startend:end_checker": ({"end_phrase": "The end."}, '"So the end."\n', "The end. So"),
    "startend:quotation": ({}, ' "a" ', '"'),
}


def checks(*kinds):
    given = [CASES[kind][0] for kind in kinds]
    return ifeval.instructions({"instruction_id_list": list(kinds), "kwargs": given})


@pytest.mark.parametrize("kind", ifeval.CHECKS)
def test_each_instruction_tells_one_response_from_another(kind):
    _, good, bad = CASES[kind]
    assert [
        ifeval.grade(checks(kind), response)["prompt_strict"] for response in (good, bad, " ")
    ] == [
        1,
        0,
        0,
    ]


@given(st.text('ab *-[]<>"\n.,1Ω', max_size=40))
def test_a_loose_grade_is_never_below_a_strict_one(response):
    found = ifeval.grade(checks(*CASES), response)
    assert 0 <= found["instruction_strict"] <= found["instruction_loose"] <= 1


def test_a_loose_check_passes_over_a_first_line():
    found = ifeval.grade(checks("startend:quotation", "punctuation:no_comma"), 'Sure:\n"**a**"')
    assert list(found.values()) == [0, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 3 = 5\n#### 1,200 eggs, not 7", 1200),
        ("So \\boxed{\\$18.00}. That took 3 steps.", 18),
        ("10-4", 4),
        ("#### Step 2: add\nIt is 18.", 18),
        ("#### 18\n\nQuestion: 3 + 4", 18),
        ("It lost -$4.5.", -4.5),
        ("1,2,3", 3),
        ("####", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@given(st.integers(-(10**12), 10**12), st.text(max_size=30))
def test_a_marked_number_is_found_after_any_text(number, before):
    assert final_number(f"{before}\n#### {number:,}") == Decimal(number)


def test_a_verdict_counts_only_at_the_end():
    answers = ["So: [[B>>A]].", "[[A>>B]], it says. **[[A=B]]**", "[[A>B]] is its claim", "[[A>A]]"]
    assert list(map(read_verdict, answers)) == [-2, 0, None, None]


@given(*[st.text("aB1 _-.'", max_size=20)] * 2)
def test_rouge_is_the_librarys_on_ascii_and_reads_other_scripts(reference, response):
    expected = RougeScorer(["rougeL", "rouge1", "rouge2"]).score(reference, response)
    assert rouge([reference], response) == {name: scores[2] for name, scores in expected.items()}
    assert rouge(["Да нет 你好"], "да 你")["rouge1"] == pytest.approx(2 / 3)
