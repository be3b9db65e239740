//! Masked words, pairs of sentences and classes, from text.

use candle_zero_models::Sample;
use candle_zero_train::{DataOptions, class_names};
use serde_json::{Value, json};

use crate::model::{Model, assert_refused, max_length, options_with, samples};
use crate::preview::preview;

const SPECIAL: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];
const CLS: u32 = 2;
const SEP: u32 = 3;
const MASK: u32 = 4;
const STOP: u32 = 5;
const VOCABULARY: u32 = 1000;

/// Its words are the numbers from 6 on, each its own id. As on the Hub, no file names its special tokens.
fn bert(head: &str) -> Model {
    let words = SPECIAL.into_iter().chain(["."]).map(str::to_owned).chain((6..VOCABULARY).map(|id| id.to_string()));
    let added = |(token, id): (&str, u32)| {
        json!({"id": id, "content": token, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let tokenizer = json!({
        "added_tokens": SPECIAL.into_iter().zip(0..).map(added).collect::<Value>(),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordLevel", "unk_token": "[UNK]", "vocab": words.zip(0..).collect::<Value>()},
    });
    let config = json!({"model_type": "bert", "architectures": [format!("BertFor{head}")], "vocab_size": VOCABULARY});
    Model::new("bert").with_file("config.json", config.to_string()).with_file("tokenizer.json", tokenizer.to_string())
}

pub fn classifier(names: &[&str]) -> Model {
    let names = names.iter().enumerate().map(|(class, name)| (class.to_string(), *name)).collect();
    bert("SequenceClassification").with_key("config.json", "id2label", names)
}

fn words(ids: std::ops::Range<u32>) -> String {
    ids.map(|id| id.to_string()).collect::<Vec<_>>().join(" ")
}

/// The tokens before any were hidden.
fn unmasked(sample: &Sample) -> Vec<u32> {
    sample.input_ids.iter().zip(&sample.labels).map(|(&id, label)| label.unwrap_or(id)).collect()
}

#[test]
fn fifteen_in_a_hundred_words_are_predicted_and_eight_in_ten_of_those_masked() {
    let dataset = bert("MaskedLM").dataset("a.txt", words(100..200), &DataOptions::default()).unwrap();
    let (mut fates, mut chosen) = ([0.0; 3], [0; 102]);
    for key in 0..2000 {
        let sample = dataset.training_sample(0, key);
        assert!(unmasked(&sample).into_iter().eq([CLS].into_iter().chain(100..200).chain([SEP])));
        assert_eq!(sample.labels.iter().flatten().count(), 15);
        for (place, label) in sample.labels.iter().enumerate().filter(|(_, label)| label.is_some()) {
            let id = sample.input_ids[place];
            assert!(id < VOCABULARY);
            fates[if id == MASK { 0 } else { 1 + usize::from(Some(id) == *label) }] += 1.0 / 30_000.0;
            chosen[place] += 1;
        }
    }
    assert!(
        fates.iter().zip([0.8, 0.1, 0.1]).all(|(found, share): (&f64, f64)| (found - share).abs() < 0.01),
        "{fates:?}"
    );
    assert!(
        chosen[0] + chosen[101] == 0 && chosen[1..101].iter().all(|count| (240..360).contains(count)),
        "{chosen:?}"
    );
    assert_eq!(dataset.training_sample(0, 7), dataset.training_sample(0, 7));
    assert_eq!(dataset.sample(0), dataset.sample(0));
}

#[test]
fn the_share_is_a_setting_and_a_short_row_has_one_word_to_predict() {
    let model = bert("MaskedLM");
    let load = |text: &str, share| model.dataset("a.txt", text, &options_with(|options| options.mask_share = share));
    let predicted = |text: &str, share| load(text, share).unwrap().sample(0).labels.iter().flatten().count();
    assert_eq!([predicted(&words(10..20), Some(0.4)), predicted("10 11", None)], [4, 1]);
    assert_ne!(load("10", Some(0.4)).unwrap().fingerprint(), load("10", None).unwrap().fingerprint());
    assert_refused(load("10", Some(15.0)), "--mlm-probability must be above 0 and at most 1");
    assert_refused(load("unknown words", None), "no row has anything to learn");
    assert_eq!(preview(&model, r#"{"text": "10"}"#), "[CLS]⟦ [MASK] → 10⟧ [SEP]");
}

#[test]
fn long_text_is_split_and_tokens_are_masked_unless_they_have_labels() {
    let model = bert("MaskedLM");
    let load = |name, text: &str| samples(&model.dataset(name, text, &max_length(4)).unwrap());
    let tokens = |name, text| load(name, text).iter().map(unmasked).collect::<Vec<_>>();
    assert_eq!(tokens("a.txt", "10 11 12"), [vec![CLS, 10, 11, SEP], vec![CLS, 12, SEP]]);
    assert_eq!(tokens("a.csv", "sentence\n10 11 12"), tokens("a.txt", "10 11 12"));
    assert_eq!(load("a.jsonl", r#"{"input_ids": [2, 10, 3]}"#)[0].labels, [None, Some(10), None]);
    let labelled = r#"{"input_ids": [2, 10, 11], "labels": [-100, -100, 12]}"#;
    assert_eq!(load("a.jsonl", labelled), [Sample::new(vec![2, 10, 11], vec![None, None, Some(12)])]);
    std::fs::remove_file(model.path("tokenizer.json")).unwrap();
    assert_refused(model.load(r#"{"input_ids": [2, 10, 3]}"#), "masking its words needs the model's tokenizer.json");
}

#[test]
fn half_the_pairs_follow_each_other_and_every_word_is_read_once() {
    // Paragraphs of eight sentences of one to four words, which count up through the whole text.
    let (mut text, mut next) = (String::new(), 10);
    for sentence in 1..=320 {
        let end = next + 1 + sentence * 7 % 11 % 4;
        text += &format!("{}.{}", words(next..end), if sentence % 8 == 0 { "\n\n" } else { " " });
        next = end;
    }
    let pairs = samples(&bert("PreTraining").dataset("a.txt", text, &max_length(19)).unwrap());
    let mut all = Vec::new();
    for pair in &pairs {
        let ids = unmasked(pair);
        let [first, second, []] = ids[1..].split(|&id| id == SEP).collect::<Vec<_>>()[..] else { panic!("{ids:?}") };
        assert!(ids[0] == CLS && ids.len() <= 19 && pair.labels.iter().any(Option::is_some));
        assert_eq!(pair.token_types, [vec![0; first.len() + 2], vec![1; second.len() + 1]].concat());
        all.extend(ids.iter().copied().filter(|&id| id > STOP));
        // Only a paragraph's last sentence, if it is left alone, is split.
        let last_word = first.iter().rfind(|&&id| id != STOP).unwrap();
        assert!(second.ends_with(&[STOP]) && (first.ends_with(&[STOP]) || !first.contains(&STOP)), "{ids:?}");
        if second[0] != STOP {
            assert_eq!(pair.class == Some(0), second[0] == last_word + 1, "{ids:?}");
        }
    }
    assert_eq!(pairs.iter().filter(|pair| pair.class == Some(1)).count(), pairs.len() / 2);
    all.sort_unstable();
    assert!(all.into_iter().eq(10..next));
}

#[test]
fn lines_are_sentences_and_one_that_is_too_long_is_split() {
    let model = bert("PreTraining");
    let pairs = |text: &str, length| samples(&model.dataset("a.txt", text, &max_length(length)).unwrap());
    assert_eq!(unmasked(&pairs("10 11 12\n13", 32)[0]), [CLS, 10, 11, 12, SEP, 13, SEP]);
    assert!(
        pairs(&words(10..16), 7)
            .iter()
            .map(unmasked)
            .eq([vec![CLS, 10, 11, SEP, 12, 13, SEP], vec![CLS, 14, SEP, 15, SEP]])
    );
    assert_refused(model.dataset("a.txt", "10 11", &max_length(4)), "--max-length must be at least 5");
}

#[test]
fn a_class_is_a_name_in_any_case_or_a_number() {
    let classes = |model: &Model, labels: &str| {
        let rows: String = labels.split(',').map(|label| format!("10,{label}\n")).collect();
        let samples = model.load_named("a.csv", format!("Review,Label\n{rows}"))?;
        candle_core::Result::Ok(samples.iter().map(|sample| sample.class.unwrap()).collect::<Vec<_>>())
    };
    let (named, rated) = (classifier(&["bad", "good"]), classifier(&["1", "2", "3"]));
    assert_eq!(classes(&named, "good,BAD ,1,0.0").unwrap(), [1, 0, 1, 0]);
    assert_eq!(classes(&rated, "3,1").unwrap(), [2, 0]);
    assert_refused(
        classes(&named, "good,fine"),
        "line 3: the label `fine` is none of the model's 2 classes, which are",
    );
    assert_refused(classes(&named, "2"), "`bad`, `good` and count from 0");
    assert_refused(classes(&rated, "0"), "the label `0` is none");
    assert_refused(classes(&named, "good,"), "line 3: `Label` is empty");
    assert_refused(named.load(r#"{"text": "10", "label": 0.5}"#), "give --task regression");
    assert_refused(named.load_named("a.txt", "10"), "name that of the labels with --label-column");
    assert_eq!(named.load(r#"{"input_ids": [2, 10], "labels": 1}"#).unwrap()[0].class, Some(1));
    assert_eq!(preview(&named, r#"{"text": "10", "label": 1}"#), "[CLS] 10 [SEP]\n→ ⟦good⟧");
}

#[test]
fn a_pair_of_texts_has_token_types_and_its_longer_text_is_cut_first() {
    let model = classifier(&["no", "yes"]);
    let expected = [Sample::new(vec![CLS, 10, 11, 12, SEP, 20, SEP], Vec::new())
        .with_token_types(vec![0, 0, 0, 0, 0, 1, 1])
        .with_class(Some(1))];
    let usual = json!({"hypothesis": "20", "premise": words(10..19), "label": "yes"}).to_string();
    assert_eq!(model.load_with(&usual, &max_length(7)).unwrap(), expected);
    let mut named = max_length(7);
    (named.text_columns, named.label_column) = (vec!["a".into(), "b".into()], Some("y".into()));
    let row = json!({"b": "20", "a": words(10..19), "y": 1, "label": 0}).to_string();
    assert_eq!(model.load_with(&row, &named).unwrap(), expected);
    assert_refused(model.load(&row), "name that of the text with --text-column");
    let labelled = options_with(|options| options.label_column = Some("y".into()));
    assert_refused(bert("MaskedLM").load_with(&row, &labelled), "--label-column is for a classifier");
}

#[test]
fn the_classes_can_be_taken_from_the_data() {
    let names = |labels: &str| {
        let model = Model::new("bert").with_file("a.tsv", format!("text\tlabel\nx\t{}", labels.replace(',', "\nx\t")));
        class_names(&[model.path("a.tsv")], &DataOptions::default())
    };
    assert_eq!(names("Spam,ham,spam ,eggs").unwrap(), ["eggs", "ham", "Spam"]);
    assert_eq!(names("10,9,-1,9.0").unwrap(), ["-1", "9", "10"]);
    assert_refused(names("a,A"), "at least 2 classes, but every label is `a`");
}

pub fn tagger() -> Model {
    bert("TokenClassification").with_key("config.json", "id2label", json!({"0": "O", "1": "B-PER", "2": "I-PER"}))
}

#[test]
fn a_words_first_token_gets_its_class_and_a_long_row_is_split() {
    // The second word has two tokens.
    let row = r#"{"id": 7, "tokens": ["10", "11.", "12", "13"], "ner_tags": ["b-per", 2, -100, "O"]}"#;
    let load = |length| samples(&tagger().dataset("a.jsonl", row, &max_length(length)).unwrap());
    let labels = vec![None, Some(1), Some(2), None, None, Some(0), None];
    assert_eq!(load(9), [Sample::new(vec![CLS, 10, 11, STOP, 12, 13, SEP], labels)]);
    assert_eq!(load(6)[1], Sample::new(vec![CLS, 13, SEP], vec![None, Some(0), None]));
    let alone = r#"{"tokens": ["10", ""], "ner_tags": ["B-PER", "O"]}"#;
    assert_eq!(tagger().load(alone).unwrap()[0].labels, [None, Some(1), None]);
    assert_refused(tagger().load(r#"{"tokens": ["10"], "ner_tags": [0, 1]}"#), "`ner_tags` has 2 entries");
    assert_refused(tagger().load(r#"{"input_ids": [2, 10], "labels": [-100, 3]}"#), "past the model's 3 classes");
}

#[test]
fn a_regression_reads_a_number() {
    let (model, options) = (classifier(&["score"]), DataOptions::default());
    let rows = samples(&model.dataset("a.csv", "Text;Score\n10;-0.25\n11; 3", &options).unwrap());
    assert_eq!(rows.iter().map(|sample| sample.value).collect::<Vec<_>>(), [Some(-0.25), Some(3.0)]);
    assert_refused(model.dataset("a.csv", "text,label\n10,NaN", &options), "a regression needs a finite number");
}

#[test]
fn roberta_has_two_separators_between_texts_and_no_token_types() {
    let config =
        json!({"model_type": "roberta", "architectures": ["RobertaForSequenceClassification"], "vocab_size": 99});
    let model = (bert("MaskedLM").with_file("config.json", config.to_string()))
        .with_file("tokenizer_config.json", json!({"cls_token": "[CLS]", "sep_token": "[SEP]"}).to_string());
    let row = r#"{"premise": "10 11 12", "hypothesis": "13", "label": 1}"#;
    let pair = &samples(&model.dataset("a.jsonl", row, &max_length(7)).unwrap())[0];
    assert_eq!((&pair.input_ids[..], &pair.token_types[..]), (&[CLS, 10, 11, SEP, SEP, 13, SEP][..], &[][..]));
}

#[test]
fn classes_that_one_file_numbers_and_another_names_are_refused() {
    let folder = tempfile::TempDir::new().unwrap();
    let files = [("a.csv", "text,label\nx,0\ny,1\n"), ("b.csv", "text,label\nx,bad\ny,good\n")].map(|(name, rows)| {
        std::fs::write(folder.path().join(name), rows).unwrap();
        folder.path().join(name)
    });
    assert_refused(candle_zero_train::class_names(&files, &Default::default()), "a.csv numbers its classes");
}
