import copy
import random

import pytest
import torch
from datasets import Dataset
from reference import (
    VARIANTS,
    assert_every_engine_gives,
    assert_same_value_and_gradients,
    cosine,
    reference_loss,
    score_queries,
)
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import (
    CachedMultipleNegativesRankingLoss,
    GISTEmbedLoss,
    MatryoshkaLoss,
    MultipleNegativesRankingLoss,
)
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding, Transformer
from transformers import BertConfig, BertModel, BertTokenizer

from mirepr.adapters import SentenceTransformersLoss
from mirepr.adapters.tokens import padded_tokens, text_ids

# The positives share no meaning with their anchors, so only training can match them.
COLUMNS = {
    "anchor": ["a red kite", "the night train", "two green apples", "an old piano"],
    "positive": ["winter tyres", "a bowl of soup", "tax law", "the north sea"],
    "negative": ["a red balloon", "the morning bus", "three pears", "a new violin"],
}


@pytest.fixture
def model():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def tiny_model(folder, letters):
    """A BERT with random weights, whose words are single letters."""
    torch.manual_seed(ord(letters[0]))
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    BertModel(
        BertConfig(
            vocab_size=len(vocabulary), hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
        )
    ).save_pretrained(folder)
    return SentenceTransformer(modules=[Transformer(str(folder)), Pooling(8)], device="cpu").double().eval()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"), "abcdefgh")


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("guide"), "hgfedcba")


def tokenised(model, columns=3, rows=9):
    draw = random.Random(0)
    texts = [[" ".join(draw.choices("abcdefgh", k=draw.randint(4, 12))) for _ in range(rows)] for _ in range(columns)]
    return [model.preprocess(column) for column in texts]


def called(loss, features):
    return loss([dict(column) for column in features], None)


def value_and_gradients(loss, model, features):
    """By `backward`, which the host's cached loss needs."""
    model.zero_grad()
    value = called(loss, features)
    (value * 3).backward()
    return value.detach().double(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize("mini_batch_size", [1, 4, 32])
@pytest.mark.parametrize(
    "wrap", [lambda _, loss: loss, lambda model, loss: MatryoshkaLoss(model, loss, [8, 3], [1, 2])]
)
def test_mini_batches_equal_the_hosts_cached_loss(tiny, mini_batch_size, wrap):
    losses = [
        wrap(tiny, kind(tiny, mini_batch_size=mini_batch_size))
        for kind in (SentenceTransformersLoss, CachedMultipleNegativesRankingLoss)
    ]
    found, expected = (value_and_gradients(loss, tiny, tokenised(tiny)) for loss in losses)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    with torch.no_grad():
        assert called(losses[0], tokenised(tiny)).item() == pytest.approx(expected[0].item())


def test_the_hosts_matryoshka_wrapper_takes_it_without_mini_batches(tiny):
    found, expected = (
        called(MatryoshkaLoss(tiny, kind(tiny), [8, 3]), tokenised(tiny, columns=2))
        for kind in (SentenceTransformersLoss, MultipleNegativesRankingLoss)
    )
    assert_same_value_and_gradients(found, expected, list(tiny.parameters()), 1e-6)


def test_the_model_sees_mini_batches_of_texts_of_like_length(tiny):
    shapes, features = [], tokenised(tiny, columns=2)
    with tiny.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0]["input_ids"].shape)):
        called(SentenceTransformersLoss(tiny, mini_batch_size=3), features)
    assert shapes == [(3, length) for x in features for length in sorted(x["attention_mask"].sum(1), reverse=True)[::3]]


@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"margin": 0.02, "contrast_anchors": False},
        {"margin": 0.05, "margin_strategy": "relative", "contrast_positives": False, "temperature": 0.1},
    ],
)
@pytest.mark.parametrize("same_tokens", [False, True])
def test_a_guide_equals_the_hosts(tiny, guide, columns, options, same_tokens):
    guide, features = tiny if same_tokens else guide, tokenised(tiny, columns)
    expected = called(GISTEmbedLoss(tiny, guide, **options), features)
    assert (
        expected < called(GISTEmbedLoss(tiny, guide, **{**options, "margin": -9}), features) - 1e-3
    )  # some are masked
    loss = SentenceTransformersLoss(tiny, guide=guide, mini_batch_size=4 if same_tokens else None, **options)
    assert_every_engine_gives(lambda: called(loss, features), expected, list(tiny.parameters()))


# Rows 0 and 1 share a positive, rows 2 and 3 an anchor. Row 4's negative is row 0's positive,
# and its positive is row 1's anchor.
WITH_DUPLICATES = [["a", "b", "c", "c", "d"], ["e e", "e e", "f", "g", "b"], ["h h h", "h a", "h b", "h c", "e e"]]


@pytest.mark.parametrize("variant", VARIANTS)
def test_duplicates_are_not_negatives(tiny, variant):
    name, settings = VARIANTS[variant]
    loss, features = SentenceTransformersLoss(tiny, name, **settings), [tiny.preprocess(x) for x in WITH_DUPLICATES]
    x, y, z = (tiny(dict(column))["sentence_embedding"] for column in features)
    candidates, false = [*y, *z], [{0, 1, 9}, {0, 1, 4, 9}, {2, 3}, {2, 3}, {4}]
    anchors = score_queries(x, y, cosine(0.05), lambda i: [c for j, c in enumerate(candidates) if j not in false[i]])
    assert_every_engine_gives(
        lambda: called(loss, features), reference_loss(loss.loss, anchors), list(tiny.parameters()), 1e-7
    )


def test_duplicates_can_count_as_in_the_host(tiny):
    features = [tiny.preprocess(x) for x in WITH_DUPLICATES]
    found, expected = (
        called(x, features)
        for x in (SentenceTransformersLoss(tiny, mask_duplicates=False), MultipleNegativesRankingLoss(tiny))
    )
    assert_same_value_and_gradients(found, expected, list(tiny.parameters()))


def test_static_embeddings_have_duplicates_too_and_no_mini_batches(tiny):
    static = SentenceTransformer(
        modules=[StaticEmbedding(copy.deepcopy(tiny.tokenizer), embedding_dim=4)], device="cpu"
    )
    features = [static.preprocess(x) for x in (["a", "b c"], ["d e", "d e"])]
    with pytest.warns(UserWarning, match="no negatives"):
        assert called(SentenceTransformersLoss(static), features) == 0
    with pytest.raises(ValueError, match="packs its texts"):
        called(SentenceTransformersLoss(static, mini_batch_size=1), features)


def test_a_text_has_one_id_however_it_is_padded_and_pictures_have_none():
    left, right = torch.tensor([[-1, 5, 6], [-1, 6, 5], [0, 5, 6]]), torch.tensor([[5, 6, -1, -1]])
    assert (text_ids(left) == text_ids(right)).tolist() == [True, False, False]
    every_text = torch.cartesian_prod(*[torch.arange(40)] * 3)
    assert len(text_ids(every_text).unique()) == len(every_text)
    assert padded_tokens({"input_ids": left, "pixel_values": torch.rand(3, 3, 2, 2)}) is None


@pytest.mark.parametrize(("columns", "options"), [(2, {}), (3, {}), (3, {"scale": 50.0})])
def test_it_equals_the_host(model, columns, options):
    features = [model.preprocess(texts) for texts in COLUMNS.values()][:columns]
    found, expected = (
        loss(model.eval(), **options)([dict(column) for column in features], None)
        for loss in (SentenceTransformersLoss, MultipleNegativesRankingLoss)
    )
    assert_same_value_and_gradients(found, expected, list(model.parameters()), 1e-4)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_real_trainer_fine_tunes_and_saves(model, tmp_path):
    def matches(model):
        anchors, *candidates = (model.encode(texts, convert_to_tensor=True) for texts in COLUMNS.values())
        return (model.similarity(anchors, torch.cat(candidates)).argmax(1) == torch.arange(4)).sum()

    assert matches(model) == 0
    arguments = SentenceTransformerTrainingArguments(
        tmp_path / "work", max_steps=12, learning_rate=2e-4, use_cpu=True, report_to="none", save_strategy="no"
    )
    loss = SentenceTransformersLoss(model, "pcc")
    SentenceTransformerTrainer(model, arguments, train_dataset=Dataset.from_dict(COLUMNS), loss=loss).train()
    model.save(str(tmp_path / "saved"))
    assert matches(SentenceTransformer(str(tmp_path / "saved"), device="cpu")) == 4
    assert "SentenceTransformersLoss" in (tmp_path / "saved" / "README.md").read_text()


def test_misuse_is_named():
    with pytest.raises(TypeError, match="first argument is the model"):
        SentenceTransformersLoss("pcc")
    with pytest.raises(ValueError, match="1 / temperature"):
        SentenceTransformersLoss(torch.nn.Identity(), scale=10, temperature=0.1)
    for option in ({"negatives": "all"}, {"margin": 0.1}, {"mini_batch_size": 0}, {"memory_bank_size": 8}):
        with pytest.raises(ValueError, match=next(iter(option)).replace("memory_bank_size", "memory bank")):
            SentenceTransformersLoss(torch.nn.Identity(), **option)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_real_trainer_takes_mini_batches_a_guide_and_prompts(tiny, guide, tmp_path):
    def trained(make_loss):
        model = copy.deepcopy(tiny)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        arguments = SentenceTransformerTrainingArguments(
            tmp_path,
            max_steps=2,
            learning_rate=0.1,
            optim="sgd",
            prompts="a b ",
            use_cpu=True,
            report_to="none",
            save_strategy="no",
        )
        model.set_pooling_include_prompt(False)
        data = Dataset.from_dict(
            {"anchor": ["a c", "b", "c d e", "d", "e f"], "positive": ["f", "g h", "h", "a a", "b c d"]}
        )
        SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=make_loss(model)).train()
        return model.state_dict()

    found = trained(lambda model: SentenceTransformersLoss(model, guide=guide, mini_batch_size=2))
    torch.testing.assert_close(found, trained(lambda model: GISTEmbedLoss(model, guide)))
    assert not all(map(torch.equal, found.values(), tiny.state_dict().values()))
