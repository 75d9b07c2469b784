"""Launch scripts as configs."""

import subprocess
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet_coordinator.config.stages import load_stages
from quartet_coordinator.data import summary
from quartet_coordinator.runtime.preflight import read_dataset
from quartet_openrlhf.scripts.convert import convert_file
from quartet_openrlhf.scripts.names import NAMES
from quartet_openrlhf.scripts.shell import Script
from tests.support.runs import write_lines

RL = "python -m openrlhf.cli.train_ppo_ray --pretrain org/m --prompt_data org/d "
PPO = RL + "--reward_pretrain org/r "


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def convert(text):
        (script := tmp_path / "run.sh").write_bytes(text.encode())
        (out := tmp_path / "configs" / "run.toml").unlink(missing_ok=True)
        try:
            convert_file(script, [], out)
        finally:
            convert.said = capsys.readouterr().out
        convert.text = out.read_text()
        return [stage.config for stage in load_stages(out, [])]

    return convert


def as_bash_runs_it(script, *arguments):
    """With launchers that only print their arguments."""
    fakes = "".join(
        f'{name}() {{ printf "%s\\0" "$@"; }}; export -f {name}; '
        for name in ("python", "ray", "deepspeed")
    )
    command = ["bash", "-c", f'{fakes} bash "$@"', "-", script, *arguments]
    words = subprocess.check_output(command, text=True).split("\0")[:-1]
    return words[words.index("openrlhf.cli.train_sft") + 1 :]


@pytest.mark.parametrize(
    "text",
    [
        r"""
        HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd); N=4 M="org/My model"
        export RATE=${RATE:-1e-6}
        ray job submit --runtime-env-json='{"a": "b"}' -- python3 -m openrlhf.cli.train_sft \
            --a "$M" --b $HERE/out-${M##*/} --c=$((N * 2 + 1)) --d $'x\ny' --e '$N' --f "a\"\$" \
            --g $RATE "$@" --h "" --i ${1%.*} --j "$N $N"x --k -1 $NOTHING  # --l 1
        """,
        """
        A=(--a "x y"   # a comment
           --b 2)
        A+=(--c $1)
        if [[ $1 == other ]]; then B=1; elif [ -z "$9" ]; then B=2; else B=3; fi
        [ "$B" -gt 1 ] && A+=(--d)
        go() { python -m openrlhf.cli.train_sft "${A[@]}" ${A[@]} --e $B --f ${A[1]} "$@"; }
        go --g 7
        """,
        "N=3\nread -r -d '' words <<EOF\nopenrlhf.cli.train_sft \\\n  --a $N \\\n  --b ${N}x\n"
        '  --c "" --d \\$N\nEOF\nif [[ ${1} != "slurm" ]]; then deepspeed --module $words; fi',
        "words=$(cat <<'END'\nopenrlhf.cli.train_sft --a $N\nEND\n)\npython -m $words",
        """
        M=$1; shift; N=${1:-none}; L=1; X=--x; R=0; (L=2; cd /); unset X
        f() { local L=3; return; L=4; }; f
        (( R > 0 )) && L=5; test "$R" = 1 && L=6; ! [ $R = 0 ] && L=7; [ -n a ] && [ -z a ] && L=8
        for K in 1 2 3; do [ $K = 2 ] && break; done
        python -m openrlhf.cli.train_sft --a $M $N $L $X $((R - 7 / 2)) $K
        exit 0
        python -m openrlhf.cli.train_sft --again
        """,
        """
        L=1; give_up() { exit; }; f() { local L=2; (give_up); }; f
        python -m openrlhf.cli.train_sft --a $L
        """,
        'N=1; bash -c "true && python -m openrlhf.cli.train_sft --a \'$N 2\' --b \\"$1\\""',
        'C="python -m openrlhf.cli.train_sft --a \'x y\'"; eval "$C --b 2" | cat',
    ],
)
def test_a_script_is_read_as_bash_runs_it(tmp_path, text):
    (script := tmp_path / "run.sh").write_text(text)
    (command,) = Script(script, ["first.arg"]).commands
    assert command.arguments == as_bash_runs_it(script, "first.arg")


_PIECES = st.sampled_from(
    [
        "a",
        "é",
        "1.5",
        "\\ ",
        "$A",
        "${A}",
        '"$A"',
        "'$A '",
        '"x ${B}"',
        "$B",
        "${E:-z}",
        '"$E"',
        "/",
    ]
)


@given(st.lists(st.lists(_PIECES, min_size=1, max_size=3).map("".join), max_size=4))
def test_any_words_expand_as_in_bash(tmp_path_factory, words):
    script = tmp_path_factory.getbasetemp() / "words.sh"
    words = [f"w{word}" for word in words]
    script.write_text(f"A='p  q' B=r E=\npython -m openrlhf.cli.train_sft {' '.join(words)} z\n")
    found = Script(script, []).commands[0].arguments
    if not any("\0" in word for word in found):
        assert found == as_bash_runs_it(script)


def test_nothing_is_run_and_no_key_is_kept(convert, tmp_path):
    text = "touch ran; X=$(touch ran) `touch ran`\n" + PPO + "--use_wandb s3cret --wandb_org $X"
    (config,) = convert("\ufeff" + text.replace(" --", " \\ \r\n --").replace("`\n", "`\r\n"))
    assert config.run.log_to == ["wandb"] and config.model.name == "org/m"
    assert not (tmp_path / "ran").exists() and "s3cret" not in convert.said + convert.text


def test_the_defaults_are_openrlhfs(convert):
    (config,) = convert(PPO)
    train = config.train.model_dump()
    wanted = {"learning_rate": 1e-6, "critic_learning_rate": 9e-6, "adam_beta2": 0.95}
    wanted |= {"kl_coef": 0.01, "kl_in": "reward", "kl_estimator": "k1", "gae_lambda": 1}
    wanted |= {"value_clip": 0.5, "mini_batches": 8, "average": "token", "correction": "none"}
    wanted |= {"schedule": "cosine", "warmup_share": 0.03, "final_rate_share": 0.1}
    assert {key: train[key] for key in wanted} == wanted
    assert (config.algorithm, config.model.critic, config.run.seed) == ("ppo", "org/r", 42)
    assert config.model.raw_scores and config.shaping.advantage_clip == 10
    (config,) = convert(PPO + "--advantage_estimator group_norm --n_samples_per_prompt 4")
    assert (config.train.average, config.train.kl_in) == ("token", "reward")


def test_dotted_and_flat_flags_give_one_config_and_each_has_a_line(convert):
    pairs = {
        "actor.model_name_or_path": "pretrain org/m",
        "data.prompt_dataset": "prompt_data org/a,org/b@en",
        "data.prompt_probs": "prompt_data_probs 0.25,0.75",
        "reward.remote_url": "remote_rm_url http://grader:5000/get_reward",
        "algo.advantage.estimator": "advantage_estimator reinforce_baseline",
        "rollout.n_samples_per_prompt": "n_samples_per_prompt 8",
        "rollout.max_new_tokens": "max_new_tokens 1000",
        "reward.overlong_buffer_len": "overlong_buffer_len 250",
        "actor.eps_clip_low_high": "eps_clip_low_high 0.1 0.3",
        "algo.dynamic_filtering_enable": "dynamic_filtering",
        "train.async_enable": "async_train",
        "ds.zero_stage": "zero_stage 3",
        "vllm.num_engines": "vllm_num_engines 16",
        "critic.adam.lr": "critic_learning_rate 1e-5",
    }
    start = "python -m openrlhf.cli.train_ppo_ray "
    dotted = convert(start + " ".join(f"--{k} {v.partition(' ')[2]}" for k, v in pairs.items()))
    assert [line.split()[0][2:] for line in convert.said.splitlines()[1:15]] == list(pairs)
    assert convert(start + " ".join(f"--{flat}" for flat in pairs.values())) == dotted
    (config,) = dotted
    assert (config.train.clip, config.train.clip_high) == (0.1, 0.3)
    assert (config.shaping.overlong_share, config.data.max_prompt_tokens) == (0.25, 1048)
    assert [(dataset.weight, dataset.subfolder) for dataset in config.data.blend] == [
        (0.25, None),
        (0.75, "en"),
    ]
    assert config.rollout.max_staleness == 1 and config.rollout.replicas == "auto"


@pytest.mark.parametrize("flag", sorted(set(NAMES.values())))
def test_no_flag_is_dropped_silently(convert, flag):
    try:
        convert(f"{PPO} --{flag} 1")
    except InputError:
        assert any(fate in convert.said for fate in ("refused", "translated"))
    assert f"  --{flag} " in convert.said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PPO + "--actor.adam.lrr 1", "did you mean --actor.adam.lr"),
        (PPO + "--use_kl_loss", "k1 in the loss"),
        (PPO + "--lora_rank 8 --lora_dropout 0.1", "dropout is always off"),
        (PPO + "--critic.max_norm 2", "the critic has the actor's"),
        (PPO + "--actor.max_norm 2", "the critic has the actor's"),
        (RL + "--remote_rm_url http://a:b@host/", "may hold a secret"),
        ("A=(1 2); A[1]=5\n" + PPO + "--seed ${A[0]}", "the assignment to"),
        ('[ -z "$1" ] && exit 1\n' + PPO, "may need its arguments"),
        (
            "S=1; [ -n a ] && [ ! -d / ] && S=2\nfor K in 1; do :; done\n" + PPO + "--seed $S",
            "depends on",
        ),
        (PPO + "--temperature hot", "hot is not a number"),
        (PPO + "--temperature 0", "rollout.temperature"),
        (PPO + "--seed $(date +%s)", r"depends on \$\(date"),
        (PPO + "--critic_pretrain $MODELS_/r", r"depends on \$MODELS_"),
        ("if grep x y; then S=1; fi\n" + PPO + "--seed $S", "the branch that sets S"),
        (f"if grep x y; then {PPO}; else {PPO} --seed 1; fi", "which of its commands run"),
        (PPO + "--save_path <YOUR_PATH> --seed 1", "placeholder"),
        (RL, "--reward.model_name_or_path: train_ppo_ray needs it"),
        ("echo python -m openrlhf.cli.train_sft", "starts nothing"),
        (PPO.replace(" ", "\xa0"), "no-break spaces"),
        ("python -m openrlhf.cli.batch_inference", "rejection-sampling"),
        ("A=aaaaaaaa\n" + "A=$A$A\n" * 40, "grows past"),
        ("f() { f; }; f", "calls itself"),
        ("A='1 2 3 4 5 6 7 8'\n" + "for a in $A; do " * 9 + ":" + "; done" * 9, "statements"),
    ],
)
def test_what_cannot_be_kept_is_refused_with_the_reason(convert, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        convert(text)
    assert not (tmp_path / "configs").exists()


def test_commands_in_turn_become_stages(convert):
    start = "deepspeed --module openrlhf.cli.train_"
    sft, reward, ppo = convert(
        f"{start}sft --pretrain org/m --dataset org/d --output_key a --save_path ./s\n"
        f"{start}rm --pretrain ./s --dataset org/d --save_path ./r\n"
        f"{RL} --pretrain ./s --reward_pretrain ./r"
    )
    assert reward.model.name == ppo.model.name == f"{sft.run.dir}/model"
    assert ppo.model.critic == ppo.rewards[0].model == f"{reward.run.dir}/model"
    assert "stages" in tomllib.loads(convert.text)


TURNS = [{"role": role, "content": role[0]} for role in ("user", "assistant") * 2]
WORSE = [*TURNS[:3], {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("flags", "row", "wanted"),
    [
        ("sft --output_key o", {"input": "q", "o": "a"}, ["User: q\nAssistant: «a</s>»"]),
        ("sft --pretrain_mode", {"input": "xyz"}, ["x«yz</s>»"]),
        (
            "sft --apply_chat_template",
            {"input": TURNS},
            ["<s>user: u<end>assistant: a<end>user: u<end>assistant: «a<end>»"],
        ),
        (
            "sft --apply_chat_template --multiturn",
            {"input": TURNS},
            ["<s>user: u<end>assistant: «a<end>»user: u<end>assistant: «a<end>»"],
        ),
        (
            "dpo --prompt_key q --input_template '[{}]' --max_len 5",
            {"q": "x", "chosen": "yyy", "rejected": "n"},
            ["[x]«yy»", "[x]«n</s>»"],
        ),
        (
            "dpo",
            {"prompt": "unused", "chosen": "q y", "rejected": "q n"},
            ["q« y</s>»", "q« n</s>»"],
        ),
        (
            "prm --placeholder_token '|' --reward_tokens y n",
            {"input": "q 1|2|", "label": ["y", "n"]},
            None,
        ),
        (
            "kto --output_key o",
            {"input": "q", "o": "a", "label": 0},
            ["User: q\nAssistant: «a</s>»"] * 2,
        ),
    ],
)
def test_data_options_mean_the_same(convert, tiny, tmp_path, flags, row, wanted):
    write_lines(tmp_path / "rows.jsonl", [row, row])
    common = f"--pretrain {tiny(chat=True)} --dataset rows.jsonl --max_samples 1"
    (config,) = convert(f"deepspeed --module openrlhf.cli.train_{flags} {common}")
    (example,) = (dataset := read_dataset(config)).train
    shown = [summary.marked(sequence, dataset.encoder) for sequence in example.sequences]
    if wanted:
        assert [text.replace("\\n", "\n") for text in shown] == wanted
    else:
        assert list(example.labels) == [1, 0] and shown[0].startswith("q 1|«2»|")


def test_a_long_prompt_keeps_its_tail_and_a_blend_its_head(convert, tiny, tmp_path):
    for name in "ab":
        write_lines(tmp_path / f"{name}.jsonl", [{"input": f"0123456{name}{n}"} for n in range(3)])
    (tmp_path / "r.py").write_text("def reward_func(*_): ...")
    flags = "--prompt_data a.jsonl,b.jsonl --max_samples 4 --max_len 8 --max_new_tokens 4"
    (config,) = convert(f"{RL} --pretrain {tiny()} --remote_rm_url r.py {flags}")
    found = [prompt.rendered for prompt in read_dataset(config).train]
    assert found == ["56a0", "56a1", "56a2", "56b0"]
