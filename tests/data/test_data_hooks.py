"""Users' own readers and collators."""

import random

import numpy as np
import pytest
import torch

from pipetune.data.batches.loader import Position, Share, StepLoader
from pipetune.general_util.errors import UserError
from support import tiny
from support.rows import examples_of, open_rows, texts_of


def hook(function, **arguments):
    return {"_target_": f"{__name__}.{function.__name__}", **arguments}


def squares(count):
    for number in range(count):
        yield {"prompt": f"{number}^2", "completion": number**2}


def sampled():
    return [{"input_ids": [random.randrange(200), np.random.randint(200), int(torch.randint(200, ()))]}] * 2


def read_words(train_file, tokenizer, end):
    with open(train_file) as file:
        for word in file.read().split():
            ids = torch.tensor(tokenizer.encode(word + end))
            yield {"input_ids": ids, "labels": ids.numpy()}


class Numbers(torch.utils.data.Dataset):
    """It has a length, but never raises IndexError."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        assert index < 2
        return {"text": str(index)}


def read_dataset(train_file, tokenizer):
    return Numbers()


def returning(value):
    return value


def test_train_file_may_be_a_function(tmp_path):
    for count, expected in [(3, ["0", "1", "4"]), (2, ["0", "1"])]:
        dataset = open_rows(tmp_path, None, train_file=hook(squares, count=count))
        assert [trained.removesuffix("<|end|>") for _, trained in texts_of(dataset)] == expected
    assert {path.suffix for path in (tmp_path / "cache/tokens").iterdir()} <= {".tokens", ".lock"}


def test_a_reader_gets_the_path_and_the_tokenizer(tmp_path):
    dataset = open_rows(tmp_path, b"not json", read_tensor_train=hook(read_words, end="</s>"))
    assert texts_of(dataset) == [("not</s>", "not</s>"), ("json</s>", "json</s>")]


def test_a_reader_may_return_a_torch_dataset(tmp_path):
    dataset = open_rows(tmp_path, None, read_tensor_train=hook(read_dataset))
    assert [text for text, _ in texts_of(dataset)] == ["0</s>", "1</s>"]


def test_a_hook_that_samples_gives_every_rank_the_same_rows(tmp_path):
    def rows(seed):
        random.random(), np.random.rand(), torch.rand(1)
        states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        examples = examples_of(open_rows(tmp_path, None, train_file=hook(sampled), seed=seed))
        assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        return examples

    assert rows(1) == rows(1) != rows(2)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "train_file: the hook returned None"),
        (5, "train_file: the hook returned int"),
        ({"text": ["a"]}, "train_file: the hook returned dict"),
        ([{"text": "a"}, "b"], "train_file, row 2: expected a dict"),
        ([{"text": "a"}, {"input_ids": [999]}], "train_file, row 2: input_ids holds 999"),
    ],
)
def test_a_hooks_bad_rows_are_named(tmp_path, value, message):
    with pytest.raises(UserError, match=message):
        open_rows(tmp_path, None, train_file=hook(returning, value=value))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_rows(tmp_path_factory.mktemp("collated"), tiny.token_examples(12), packing=False, max_seq_length=32)


def collated(dataset, collator, position=None, replica=0, replicas=1):
    return StepLoader(dataset, Share(4, 1, 4 // replicas, replica, replicas), collator).step(position or Position())


def test_a_collator_changes_the_labels_that_are_counted(dataset):
    batches = collated(dataset, lambda examples: [e | {"labels": torch.tensor(e["input_ids"])} for e in examples])
    for batch in batches:
        assert batch.labels.tolist() == [*batch.input_ids[1:].tolist(), -100]
        assert batch.supervised == batch.tokens - 1 > 0


def test_a_random_collator_agrees_between_stages_and_layouts(dataset):
    def noise(examples):
        ids = [random.randrange(200), np.random.randint(200), int(torch.randint(200, ()))]
        return [{"input_ids": ids, "labels": ids}]

    def drawn(**where):
        return [tuple(batch.input_ids.tolist()) for batch in collated(dataset, noise, **where)]

    assert len({*drawn(), *drawn(position=Position(0, 4)), *drawn(position=Position(1, 0))}) == 12
    assert drawn(replica=1, replicas=2) == drawn()[1::2]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"input_ids": [[1, 2]], "labels": [[1, 2]]}, "a list of examples, not dict"),
        ([{"input_ids": [1, 2]}], "with input_ids and labels"),
        ([{"input_ids": [1, 2], "labels": [1]}], "equally long"),
        ([{"input_ids": [1.5, 2], "labels": [1, 2]}], "whole numbers"),
        ([{"input_ids": [1, 999], "labels": [1, 2]}], "holds 999"),
        ([{"input_ids": [1] * 33, "labels": [1] * 33}], "33 tokens"),
    ],
)
def test_a_collators_bad_result_is_refused(dataset, result, message):
    with pytest.raises(UserError, match=f"collator.*{message}"):
        collated(dataset, lambda examples: result)
