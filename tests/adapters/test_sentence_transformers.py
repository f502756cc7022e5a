import pytest
import torch
from datasets import Dataset
from reference import assert_same_value_and_gradients
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from mirepr.adapters import SentenceTransformersLoss

# The positives share no meaning with their anchors, so only training can match them.
COLUMNS = {
    "anchor": ["a red kite", "the night train", "two green apples", "an old piano"],
    "positive": ["winter tyres", "a bowl of soup", "tax law", "the north sea"],
    "negative": ["a red balloon", "the morning bus", "three pears", "a new violin"],
}


@pytest.fixture
def model():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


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
