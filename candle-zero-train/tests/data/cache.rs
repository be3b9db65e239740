//! Tokens that are kept on disk.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use candle_zero_train::{ChatTemplate, DataOptions, Dataset};

use crate::model::{Model, assert_refused, max_length, options_with, sample, samples};
use crate::notices::notices;

const ROWS: &str = "{\"question\": \"a\", \"answer\": \"b\", \"note\": \"c\"}\n{\"question\": \"long\", \"answer\": \"er\", \"note\": \"d\"}\n";
const HIT: &str = "using the cached tokens";

fn cached(model: &Model) -> Vec<PathBuf> {
    fs::read_dir(model.path("cache")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_second_load_skips_tokenising_and_says_the_same() {
    let model = Model::decoder();
    let mut options = model.own_cache();
    options.max_length = Some(6);
    let plain = model.dataset("a.jsonl", ROWS, &max_length(6)).unwrap();
    for (name, is_hit) in [("a.jsonl", false), ("a.jsonl", true), ("renamed.jsonl", true)] {
        let (dataset, said) = notices(|| model.dataset(name, ROWS, &options).unwrap());
        assert_eq!(said.contains(HIT), is_hit, "{said}");
        assert!(said.contains(&format!("{name}: reading `question`")), "{said}");
        assert!(said.contains("1 of 2 rows were cut to 6 tokens"), "{said}");
        assert_eq!((samples(&dataset), dataset.fingerprint()), (samples(&plain), plain.fingerprint()));
        assert_eq!(cached(&model).len(), 1);
    }
}

#[test]
fn a_cached_run_repeats_every_notice() {
    let model = Model::decoder();
    let rows = b"My caf\xe9's chats\nmessages,id\n\"[{'role': 'user', 'content': 'a'}, {'role': 'bot', 'content': ''}]\",1\n,2";
    let [first, second] = [(); 2].map(|()| notices(|| model.dataset("a.csv", rows, &model.own_cache()).unwrap()).1);
    for words in ["no chat template", "header is line 2", "is not UTF-8", "an empty answer", "are left out"] {
        assert!(first.contains(words), "{words}: {first}");
    }
    assert!(second.contains(HIT) && first.lines().skip(1).eq(second.lines().skip(1)), "{second}");
}

#[test]
fn the_fingerprint_is_of_the_samples_alone() {
    let fingerprint = |samples: Vec<_>| Dataset::from_samples(samples).unwrap().fingerprint();
    let cut = Model::decoder().dataset("a.jsonl", ROWS, &max_length(6)).unwrap();
    assert_eq!((cut.row_counts().cut, cut.fingerprint()), (1, fingerprint(samples(&cut))));

    let one = || sample(&[1, 2], &[1, 2]);
    let all = [
        vec![one()],
        vec![sample(&[1, 3], &[1, 2])],
        vec![sample(&[1, 2], &[-100, 2])],
        vec![sample(&[1], &[2, 1, 2])],
        vec![one().with_token_types(vec![0, 1])],
        vec![one().with_class(Some(0))],
        vec![one(), sample(&[3, 4], &[3, 4])],
        vec![sample(&[3, 4], &[3, 4]), one()],
    ];
    assert_eq!(all.len(), HashSet::from(all.map(fingerprint)).len());

    // Checkpoints store it, so no release may change it.
    let whole = sample(&[1, 2], &[-100, 2]).with_token_types(vec![0, 1]).with_class(Some(3));
    assert_eq!(fingerprint(vec![whole]), 0xfa10_6881_f062_4d4d);
}

#[test]
fn whatever_changes_the_tokens_changes_the_key() {
    let cache = tempfile::tempdir().unwrap();
    let (plain, decoder) = (DataOptions::default, Model::decoder);
    let template = |text: &str| format!("{{% for m in messages %}}{text}{{{{ m.content }}}}{{% endfor %}}");
    let with_variable = |x: &str| options_with(|options| _ = options.chat_template_kwargs.insert("x".into(), x.into()));
    let on_day = |day: u64| options_with(|options| options.time = Some(UNIX_EPOCH + Duration::from_secs(day * 86_400)));
    let (today, with_tools) =
        ("{{ strftime_now('%j') }}", ROWS.replace("\"note", "\"tools\": [{\"name\": \"f\"}], \"note"));
    let with_tool_template = |text: &str| {
        decoder().with_file("additional_chat_templates/tool_use.jinja", "{{ tools }}".to_owned() + &template(text))
    };
    let mut seen = Vec::new();
    for (model, name, rows, options) in [
        (decoder(), "a.jsonl", ROWS.to_owned(), plain()),
        (decoder(), "a.jsonl", ROWS.replace("long", "lung"), plain()),
        (decoder(), "a.txt", "text\nab".to_owned(), plain()),
        (decoder(), "a.csv", "text\nab".to_owned(), plain()),
        (
            decoder(),
            "a.jsonl",
            ROWS.to_owned(),
            options_with(|options| options.chat_template = Some(ChatTemplate::None)),
        ),
        (decoder().with_template(&template("{{ x }}")), "a.jsonl", ROWS.to_owned(), with_variable("p")),
        (decoder().with_template(&template("{{ x }}")), "a.jsonl", ROWS.to_owned(), with_variable("q")),
        (decoder().with_template(&template(today)), "a.jsonl", ROWS.to_owned(), on_day(100)),
        (decoder().with_template(&template(today)), "a.jsonl", ROWS.to_owned(), on_day(101)),
        (with_tool_template("3"), "a.jsonl", with_tools.clone(), plain()),
        (with_tool_template("4"), "a.jsonl", with_tools, plain()),
        (decoder(), "a.jsonl", ROWS.to_owned(), max_length(5)),
        (decoder(), "a.jsonl", ROWS.to_owned(), options_with(|options| options.response_column = Some("note".into()))),
        (decoder().with_key("config.json", "n_positions", 4.into()), "a.jsonl", ROWS.to_owned(), plain()),
        (decoder().with_key("config.json", "model_type", "t5".into()), "a.jsonl", ROWS.to_owned(), plain()),
        (decoder().with_tokenizer(&["$A"]), "a.jsonl", ROWS.to_owned(), plain()),
        (decoder().with_template(&template("1")), "a.jsonl", ROWS.to_owned(), plain()),
        (decoder().with_file("chat_template.jinja", template("2")), "a.jsonl", ROWS.to_owned(), plain()),
    ] {
        let load = |options| samples(&model.dataset(name, &rows, options).unwrap());
        let (expected, mut through_cache) = (load(&options), options.clone());
        through_cache.cache_dir = Some(cache.path().into());
        assert_eq!(load(&through_cache), expected);
        assert!(!seen.contains(&expected));
        seen.push(expected);
    }
}

#[test]
fn a_damaged_cache_is_made_again_and_leftovers_go() {
    let model = Model::decoder();
    let expected = model.load_with(ROWS, &model.own_cache()).unwrap();
    let file = cached(&model).remove(0);
    let whole = fs::read(&file).unwrap();
    let flipped = |place: usize| [&whole[..place], &[whole[place] ^ 1], &whole[place + 1..]].concat();
    let damages = (0..whole.len()).step_by(13).chain([whole.len() - 1]).map(flipped);
    for damaged in damages.chain([Vec::new(), whole[..whole.len() - 4].to_vec(), [&whole[..], b"x"].concat()]) {
        fs::write(&file, damaged).unwrap();
        fs::write(file.with_extension("killed.part"), "").unwrap();
        let (found, said) = notices(|| model.load_with(ROWS, &model.own_cache()).unwrap());
        assert!(found == expected && said.contains("is damaged"), "{said}");
        assert!(cached(&model) == [file.clone()] && fs::read(&file).unwrap() == whole);
    }
}

#[test]
fn loads_that_start_together_tokenise_once() {
    let model = Model::decoder().with_file("a.jsonl", ROWS.repeat(200));
    let start = std::sync::Barrier::new(4);
    let load = || {
        start.wait();
        notices(|| samples(&Dataset::load(&model.path("a.jsonl"), &model.folder(), &model.own_cache()).unwrap()))
    };
    let loads = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(load)).map(|thread| thread.join().unwrap()));
    let expected = model.load(ROWS.repeat(200)).unwrap();
    assert!(loads.iter().all(|(found, _)| *found == expected));
    assert_eq!(loads.iter().filter(|(_, said)| said.contains(HIT)).count(), 3);
}

#[test]
fn bad_rows_leave_no_tokens_and_a_bad_folder_is_named() {
    let model = Model::decoder();
    assert_refused(model.load_with(format!("{ROWS}}}"), &model.own_cache()), "line 3");
    assert!(cached(&model).iter().all(|file| file.extension().unwrap() == "lock"));
    let options = options_with(|options| options.cache_dir = Some(model.path("config.json")));
    assert_refused(model.load_with(ROWS, &options), "Choose another folder with --cache-dir");
}
