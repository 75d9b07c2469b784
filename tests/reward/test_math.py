"""The `math` rule and the `gsm8k` suite. The expected grades are model-labelled."""

import json
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.final_answer import final_answer
from quartet.numerals import read_numeral
from quartet.reasoning import after_reasoning
from quartet.v1.reward_pb2 import Sample
from quartet_coordinator.evaluation.suites.gsm8k import final_number
from quartet_reward.math_grader import is_correct
from quartet_reward.rules import IfEval, Math, Rouge
from quartet_reward.scorer import Score

# A response, the number that is its final answer, and others that it mentions.
NUMERIC = [
    (r"First \boxed{12}. Hmm, I dropped a term. It should be \boxed{14}.", 14, [12]),
    (r"That gives \boxed{12}. No, wait: the answer is 14.", 14, [12]),
    (r"So \boxed{14}. I hope the answer is clear after 3 steps.", 14, [3]),
    (r"So \boxed{14}. If the answer is 15, the total is odd.", 14, [15]),
    (r"Put it in \boxed{}. We get $\boxed{14}$, as \boxed{} asks.", 14, []),
    (r"\boxed{7} or maybe \boxed{14}", None, [7, 14]),
    ("$\\boxed{7}$\n$\\boxed{14}$", None, [7, 14]),
    ("The answer is 7 or 14.", None, [7, 14]),
    ("It could be 7 or 14", None, [7, 14]),
    (r"\boxed{\frac{1}{2}} or \boxed{0.5}", 0.5, [1, 2]),
    (r"\boxed{\frac{18}{5}}", 3.6, [18, 5]),
    (r"\boxed{2\sqrt{3}}", None, [2, 3]),
    (r"It is 7, so \boxed{14", None, [7, 14]),
    (r"\boxed{25 \text{ cm}^2}", 25, [2]),
    (r"\boxed{x = 6 + 8 = 14}", 14, [6, 8]),
    ("<think>It is 14, surely: \\boxed{14}", None, [14]),
    ("<think>\\boxed{14}</think>", None, [14]),
    ("It is \\boxed{7}.</think>It is 14.", 14, [7]),
    ("[THINK]\\boxed{7}[/THINK]14", 14, [7]),
    ("<|channel|>analysis<|message|>\\boxed{7}", None, [7]),
    ("<|channel|>analysis<|message|>\\boxed{7}<|end|><|channel|>final<|message|>14", 14, [7]),
    ("<|channel>thought\n\\boxed{7}", None, [7]),
    ("<|channel>thought\n\\boxed{7}\n<channel|>14", 14, [7]),
    ("<answer>7</answer> Oops. <answer> 14 eggs </answer> from 2 hens", 14, [7, 2]),
    ("Half is $8/2 = 4$.\n#### 14\n\nQuestion: 3 + 4", 14, [4, 7]),
    ("#### 1.\nAdd 6 and 8 to get 14.", 14, [1]),
    ("**Final Answer:** 14 apples in 2 baskets", 14, [2]),
    ("**Final Answer**\n\n$$\n14\n$$\nfrom 2 sums", 14, [2]),
    ("Final Answer: The largest $n$ below 20 is 14.", 14, [20]),
    ("The answer is 6 apples + 8 apples = 14 apples.", 14, [6, 8]),
    ("The answer is 14, because 14 * 2 = 28.", 14, [28]),
    ("The answer is 14, not 15.", 14, [15]),
    ("Answer: 3 + 4 = 7 on one day.\nOn two days she has 14.", 14, [7]),
    ("Pens cost $5 and books $9, so she pays $14.", 14, [5, 9]),
    ("He is left with -$4.50.", -4.5, [4.5]),
    ("In all, $1,450,000.", 1450000, [0, 450]),
    ("In all, 118 000 people.", 118000, [0, 118]),
    ("It takes 2.5e-3 seconds.", "0.0025", [3, -3]),
]


def exactly(number):
    return None if number is None else Fraction(str(number))


@pytest.mark.parametrize(("response", "number", "others"), NUMERIC)
def test_the_rule_and_the_suite_grade_only_the_final_answer(response, number, others):
    assert final_number(response) == exactly(number)
    answer = after_reasoning(response) or ""
    assert number is None or is_correct(answer, str(number))
    assert not any(is_correct(answer, str(other)) for other in others)


@pytest.mark.parametrize(
    ("label", "right", "wrong"),
    [
        ("7.5E-4", [r"\frac{3}{4000}", r"7.5 \cdot 10^{-4}", ".00075"], ["7.5e - 4", "0.00076"]),
        ("6.02e23", [r"602 \times 10^{21}", r"2 \cdot 3.01 \times 10^{23}"], ["6.03e23"]),
        ("3e-09", ["0.000000003", r"\frac{3}{10^9}"], ["0", "4e-9", r"\frac{4}{10^9}"]),
        (r"\frac{1}{2^{80}}", [r"2^{-80}"], ["0", r"2^{-81}", r"\frac{1}{3^{80}}"]),
        ("0", ["0.0", "-0"], ["0.0000001", r"10^{-30}"]),
        ("1", ["1.000000"], ["1.0000001", "0.9999999", "1 1/2"]),
        (r"\frac{1}{3}", ["0.333333", "2/6"], ["0.33", "0.333334"]),
        ("0.30000000000000004", ["0.3"], ["0.31"]),
        ("12345678901234567890", ["12,345,678,901,234,567,890"], ["12345678901234567891"]),
        ("(0.0000001, 2)", [r"(10^{-7}, 2)"], ["(0.0000002, 2)", "(2, 0.0000001)"]),
        (r"12.5\%", ["12.5", "0.125", r"12.5\%"], [r"0.125\%", "1250"]),
        (r"\sqrt{2}", ["√2", "1.414214", r"2^{1/2}"], ["2", "1.41"]),
        (r"\text{listen}", ["Listen", r"\textbf{listen}"], ["silent", r"\text{enlist}"]),
        ("no", [r"\text{No}"], ["on", "yes"]),
        ("north, west", [r"\text{west and north}"], ["thorn, stew", "north"]),
        ("xy", ["yx", r"x \cdot y"], ["x"]),
        ("2h", [r"h \cdot 2"], ["2m"]),
        ("B", ["(B)", r"\textbf{(B)}\ 42", "B."], ["A", "B or C", "(B), (C)", "Banana"]),
        ("9:15", [r"9:15\text{ a.m.}", "09:15"], ["3:05", "18:30"]),
        ("3:4", ["6:8"], ["4:3"]),
        ("-2, 5", ["5, -2", "x = -2, x = 5"], ["5", "-2, 5, 6"]),
        ("7", ["7"], ["7^{7^{7^{7}}}", "(10^{9})!", "2^{2^{2^{2^{2^{2}}}}} + 1"]),
        ("2^{2^{30}}", ["2^{2^{30}}"], ["4"]),
    ],
)
def test_answers_are_equal_by_their_value(label, right, wrong):
    grades = {answer: is_correct(rf"So $\boxed{{{answer}}}$.", label) for answer in right + wrong}
    assert grades == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)


@pytest.mark.parametrize(
    ("label", "response"),
    [
        ("3, 6", r"The width is \boxed{3} and the area is \boxed{6}."),
        ("1, 2", "The roots are $x = 1$ and $x = 2$."),
        ("2.74", "Il reste 2,74 euros."),
        ("2x + 2", "The answer is 2(x + 1)."),
        ("yes", "It has 3 factors, so the answer is **yes**."),
        ("C", "A is too small.\nAnswer: (C) 42"),
        ("Twice 8 is 2*8 = <<2*8=16>>16.\n#### 16", "16"),
        (r"It is $\frac{6}{8} = \boxed{\frac{3}{4}}$.", r"\frac34"),
    ],
)
def test_other_forms_of_labels_and_answers(label, response):
    assert is_correct(response, label)


NUMBERS = st.builds(
    lambda digits, exponent: Decimal(digits).scaleb(exponent),
    st.integers(-99_999, 99_999),
    st.integers(-30, 20),
)
FORMS = st.sampled_from(
    [
        "{:f}".format,
        "{:,f}".format,
        "{:e}".format,
        lambda number: f"{number:e}".replace("e", r" \times 10^{") + "}",
        lambda number: "{}/{}".format(*number.as_integer_ratio()),
    ]
)
MARKS = st.sampled_from([r"\boxed{%s}", "#### %s", "<answer>%s</answer>", "The answer is %s."])


@given(NUMBERS, NUMBERS, FORMS, FORMS, MARKS)
def test_a_number_equals_itself_in_any_form_and_no_other(number, other, first, second, mark):
    response = f"Perhaps \\boxed{{{first(other)}}}. That was a mistake.\n{mark % first(number)}"
    assert read_numeral(first(number)).value == number
    assert final_number(response) == number
    assert is_correct(response, second(number))
    assert is_correct(response, second(other)) == (number == other)


PIECES = [
    *"{}$\\()[]=,.-/ \n19x",
    r"\boxed",
    r"\frac",
    "####",
    "<answer>",
    "</answer>",
    "answer is",
]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_can_be_read(text):
    answer = final_answer(text)
    assert answer is None or all(answer.parts)
    assert final_number(f"<think>{text}") is None
    assert final_number(f"<think>{text}</think>7") == 7


async def test_rules_see_reasoning_that_the_chat_template_opened():
    opened = "<|Assistant|><think>\n"

    def samples(label, *responses):
        fields = {"label_json": json.dumps(label), "rendered_prompt": opened}
        return [Sample(response=response, **fields) for response in responses]

    found = await Math().score(samples(2e-5, r"\boxed{0.00002}", r"Hm.</think>\boxed{0.00002}"))
    assert found == [Score(0), Score(1)]
    assert final_number(r"\boxed{3}", opened) is None
    found = await Rouge().score(samples("a cat", "a cat", "A dog?</think>a cat"))
    assert [score.reward for score in found] == [0, 1]
    no_comma = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    found = await IfEval().score(samples(no_comma, "Hi", "Well, hm.</think>Hi"))
    assert [score.reward for score in found] == [0, 1]
