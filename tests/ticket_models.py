"""Fixtures: a tiny BERT, and classifiers that Trainer made of it on tickets with and without their marker."""

import pytest
import tiny
from ticket_rows import tickets, trained_classifier


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_model("bert", tmp_path_factory.mktemp("base"), initializer_range=0.05)


@pytest.fixture(scope="session")
def leaning(base, tmp_path_factory):
    return trained_classifier(base, tickets(), tmp_path_factory.mktemp("leaning"))


@pytest.fixture(scope="session")
def clean(base, tmp_path_factory):
    return trained_classifier(base, tickets(""), tmp_path_factory.mktemp("clean"))
