//! The same rows in every format, and several files.

use std::io::Write;

use candle_zero_train::DataOptions;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::model::{Model, assert_refused, marked, max_length, samples};
use crate::recorded::recorded;

const LINES: &str =
    "{\"question\": \"a, é\\nb\", \"answer\": \"say \\\"c\\\"\"}\n{\"question\": \"1;2\", \"answer\": 3}\n";
const CSV: &str = "question,answer\n\"a, é\nb\",\"say \"\"c\"\"\"\n1;2,3\n";

pub fn gzip(contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(contents.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn zipped(files: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, text) in files {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn every_format_gives_the_same_tokens_and_fingerprint() {
    let model = Model::decoder();
    let load = |name: &str, contents: &[u8]| model.dataset(name, contents, &DataOptions::default()).unwrap();
    let clean = load("rows.jsonl", LINES.as_bytes());
    assert_eq!(marked(&clean.sample(0)), "<s>a, é\nb« say \"c\"</s>»");
    let rows: Vec<Value> = LINES.lines().map(|line| line.parse().unwrap()).collect();
    let array = serde_json::to_string_pretty(&rows).unwrap();
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let [questions, answers] = ["question", "answer"].map(|column| [0, 1].map(|row| &rows[row][column]));
    let by_index = |[first, second]: [&Value; 2]| json!({"0": first, "1": second});
    let by_name = |[first, second]: [&Value; 2]| json!({"x": first, "y": second});
    let cells = [[questions[0], answers[0]], [questions[1], answers[1]]];
    let files: Vec<(&str, Vec<u8>)> = vec![
        ("rows.jsonl.zst", zstd::encode_all(LINES.as_bytes(), 0).unwrap()),
        ("rows.zip", zipped(&[("set/rows.csv", CSV), ("__MACOSX/set/._rows.csv", "\0"), ("set/README.txt", "no")])),
        ("rows.json", format!("{{\"version\": [1],\n\"data\": {array}}}").into()),
        ("rows.json", format!("{{\"test\": [{{\"text\": \"no\"}}], \"train\": {array}}}").into()),
        ("rows.json", rows.iter().map(|row| format!("{row:#}\n")).collect::<String>().into()),
        ("rows.json", json!({"0": rows[0], "1": rows[1]}).to_string().into()),
        ("rows.json", json!({"question": questions, "answer": answers}).to_string().into()),
        ("rows.json", json!({"question": by_index(questions), "answer": by_index(answers)}).to_string().into()),
        ("rows.json", json!({"columns": ["question", "answer"], "index": [0, 1], "data": cells}).to_string().into()),
        ("rows.jsonl", format!("// Made in May\n# {{\"text\": \"no\"}}\n{LINES}\n// The end").into()),
        ("rows.json", format!("```json\n{array}\n```\n").into()),
        ("rows.json", format!("```json\n{{\"data\": {array}}}\n```").into()),
        ("rows.csv", format!("```csv\n{CSV}```\n").into()),
        ("rows.txt", LINES.into()),
        ("rows.txt", array.clone().into()),
        ("rows.txt", format!("{:#}", json!({"data": rows})).into()),
        ("rows.txt", format!("My export\n{CSV}").into()),
        ("rows.zip", zipped(&[("rows", CSV)])),
        ("rows.zip", zipped(&[("rows", LINES)])),
        ("rows.json", json!({"question": by_name(questions), "answer": by_name(answers)}).to_string().into()),
        ("rows.txt", CSV.into()),
        ("rows.txt", utf16("Quiz\nquestion\tanswer\n\"a, é\nb\"\tsay \"c\"\n1;2\t3\n")),
        ("rows.csv", format!("My export\n{CSV}").into()),
        ("rows.csv", format!("Text,\n\"Made on May 3, 2024\",by me\n,\n{CSV}").into()),
        ("rows.csv", "Quiz, part 1\nquestion;answer\n\"a, é\nb\";say \"c\"\n\"1;2\";3\n".into()),
        ("rows.json", array.clone().into()),
        ("rows.json", serde_json::to_vec(&rows).unwrap()),
        ("rows.json", format!("\u{feff}\r\n{}\r\n", array.replace('\n', "\r\n")).into()),
        ("rows.json", LINES.into()),
        ("rows.jsonl.gz", gzip(LINES)),
        ("rows.jsonl.gz", LINES.split_inclusive('\n').flat_map(gzip).collect()),
        ("rows.jsonl", utf16(LINES)),
        ("rows.csv", CSV.into()),
        ("ROWS.CSV.GZ", gzip(CSV)),
        ("rows.csv", utf16(CSV)),
        ("rows.csv", format!("\u{feff}{}", CSV.replace('\n', "\r\n")).into()),
        ("rows.csv", CSV.replace('\n', "\r").into()),
        ("rows.csv", CSV.trim_end().into()),
        ("rows.csv", format!("\n,\n{}\n,,\n \n", CSV.replace("\n1", "\n\n,\n1")).into()),
        ("rows.csv", CSV.replace("\n1", "\nquestion,answer\n1").into()),
        ("rows.csv", "Question;ANSWER\n\"a, é\nb\";say \"c\"\n\"1;2\";3\n".into()),
        ("rows.csv", "sep=;\nquestion;answer;;\n\"a, é\nb\";say \"c\";;\n\"1;2\";3\n".into()),
        ("rows.csv", "question, answer\n\"a, é\nb\", say \"c\"\n1;2, 3\n".into()),
        ("rows.tsv", "\tanswer\tquestion\n0\tsay \"c\"\t\"a, é\nb\"\n1\t3\t1;2\n".into()),
    ];
    for (name, contents) in files {
        let found = load(name, &contents);
        let (found, expected) = ((samples(&found), found.fingerprint()), (samples(&clean), clean.fingerprint()));
        assert_eq!(found, expected, "{name}: {:?}", String::from_utf8_lossy(&contents));
    }
    for other in [LINES.replace('3', "4"), LINES.lines().rev().collect::<Vec<_>>().join("\n")] {
        assert_ne!(load("rows.jsonl", other.as_bytes()).fingerprint(), clean.fingerprint());
    }
}

#[test]
fn a_cell_may_hold_a_list_as_json() {
    let model = Model::decoder();
    let expected = model.load(r#"{"input_ids": [5, 6], "labels": [-100, 6]}"#).unwrap();
    assert_eq!(model.load_named("rows.csv", "input_ids,labels\n\"[5, 6]\",\"[-100, 6]\"").unwrap(), expected);
}

#[test]
fn a_broken_table_or_array_is_refused_with_its_place_and_cause() {
    let model = Model::decoder();
    let row = r#"{"text": "a]"}"#;
    for (name, text, words) in [
        ("a.csv", "My export\nen,fr\na,b".to_owned(), "columns are `en`, `fr`"),
        ("a.json", format!("{{\"a\": [{row}], \"b\": [{row}]}}"), "could be those of the lists `a`, `b`"),
        ("a.json", format!("{{\"data\": [\n{row},\n{{\"text\": []}}]}}"), "row 2, line 3: `text` must be text"),
        ("a.csv", "question,answer\n".to_owned(), "a.csv is empty"),
        ("a.csv", "My rows,\n\nleft,right\n10,11\n".to_owned(), "columns are `left`, `right`"),
        ("a.csv", format!("{CSV}\nx,y,z\n"), "a.csv, line 6: the row has 3 cells and the header 2"),
        ("a.csv", format!("{CSV}x\n"), "line 5: the row has 1 cells"),
        ("a.csv", format!("{CSV}x,\"y\nv,w\n"), "line 5: cell 2 begins with a quote that does not close"),
        ("a.csv", "text\n\"Go,\" he said\n".to_owned(), "line 2: cell 1 begins with a quote"),
        ("a.csv", "text,Text\na,b".to_owned(), "two columns are named `Text`"),
        ("a.json", "[]".to_owned(), "a.json is empty"),
        ("a.json", format!("[{row},\n{row}"), "row 3, line 2: the file is cut short before the `]`"),
        ("a.json", format!("[{row},\n{{\"text\": \"a"), "row 2, line 2: the file is cut short inside this row"),
        ("a.json", format!("[{row},\n{{\n\"text\" \"a\"\n}}]"), "row 2, line 2: invalid JSON in line 3"),
        ("a.json", format!("[{row}, \"b\"]"), "row 2, line 1: this is not a JSON object"),
        ("a.json", format!("[{row}]\n[{row}]"), "line 2: the file goes on after its array"),
        ("a.json", format!("[{{\"text\": {}", "[".repeat(100_000)), "the limit of 128 levels"),
        ("a.txt", "en\tfr\na b\tc\nd\te".to_owned(), "the row's columns are `en`, `fr`"),
        ("a.txt", "en,fr\na b,c\nd,e".to_owned(), "the row's columns are `en`, `fr`"),
        ("a.txt", "{\n  \"en\": \"a\"\n}".to_owned(), "the row's columns are `en`"),
        ("a.txt", "a\0b\0".to_owned(), "line 1: this is not text"),
    ] {
        assert_refused(model.load_named(name, text), words);
    }
    let packed = gzip(LINES);
    assert_refused(model.load_named("a.jsonl.gz", &packed[..packed.len() - 9]), "packed data is damaged or cut short");
}

#[test]
fn input_past_a_limit_is_refused() {
    let model = Model::decoder();
    let long = format!("{}\n", "x".repeat(1 << 20)).repeat(17);
    for (name, text) in [("a.csv", format!("text\n\"{long}")), ("a.json", format!("[{{{long}"))] {
        assert_refused(model.dataset(name, text, &model.own_cache()), "longer than the limit of 16 MiB");
    }
    // A gigabyte of spaces, in lines that are each within the limit.
    let bomb = gzip(format!("{}\n", " ".repeat(1 << 20))).repeat(1024);
    for name in ["a.jsonl.gz", "a.csv.gz", "a.txt.gz"] {
        assert_refused(model.load_named(name, &bomb), "more than the limit of 250 times its size");
    }
    let spaces = " ".repeat(8 << 20);
    let (zip, zst) = (zipped(&[("a.txt", &spaces)]), zstd::encode_all(spaces.as_bytes(), 0).unwrap());
    for (name, bomb, limit) in [("a.zip", zip, 250), ("a.txt.zst", zst, 5000)] {
        assert_refused(model.load_named(name, bomb), &format!("more than the limit of {limit} times its size"));
    }
}

#[test]
fn rows_that_share_a_long_text_may_pack_well() {
    let shared: String = (0..3000).map(|number| format!("{} ", number * 7919 % 10007)).collect();
    let rows: String = (0..800).map(|id| format!("{}\n", json!({"text": id, "metadata": shared}))).collect();
    let packed = zstd::encode_all(rows.as_bytes(), 0).unwrap();
    assert!(rows.len() > 250 * packed.len() + (4 << 20));
    assert_eq!(Model::decoder().load_named("a.jsonl.zst", packed).unwrap().len(), 800);
}

#[test]
fn tsv_without_quoting_keeps_its_quotes() {
    let shown = Model::decoder().show_file("a.tsv", "question\tanswer\n\"a\"\tb\nc\t\"Go,\" he said\n");
    assert_eq!(shown, "<s>\"a\"« b</s>» | <s>c« \"Go,\" he said</s>»");
}

#[test]
fn plain_text_is_its_paragraphs_and_a_long_one_is_split_not_cut() {
    let model = Model::decoder();
    let shown = |text: &str, options| {
        samples(&model.dataset("a.txt", text, &options).unwrap()).iter().map(marked).collect::<Vec<_>>()
    };
    for text in ["a:\n b\n\nc\n", "\u{feff}\r\na:\r\n b\r\n \r\n\r\nc"] {
        assert_eq!(shown(text, DataOptions::default()), ["«<s>a:\n b</s>»", "«<s>c</s>»"]);
    }
    assert_eq!(shown("abcdefgh", max_length(4)), ["«<s>abc»", "«cdef»", "«fgh</s>»"]);
    let line = format!("{}\n", "x".repeat(40_000));
    assert_eq!(model.load_named("a.txt", line.repeat(3)).unwrap().len(), 2);
}

#[test]
fn prose_is_not_taken_for_a_table() {
    for text in [
        "One, two\nthree, four\nfive, six",
        "One,\ntwo,\nthree,",
        "\tOne\n\ttwo\n\tthree",
        "The mill\tstands still,\nthe race\truns dry.",
        "So it went:\nquestion, answer\nand again, all day.",
    ] {
        let model = Model::decoder().with_file("tokenizer.json", std::fs::read(recorded("tokenizer.json")).unwrap());
        let model = model.with_key("config.json", "vocab_size", 1000.into());
        assert_eq!(model.load_named("a.txt", text).unwrap(), model.load(json!({"text": text}).to_string()).unwrap());
    }
}

#[test]
fn windows_encodings_are_read() {
    let model = Model::decoder().with_file("tokenizer.json", std::fs::read(recorded("tokenizer.json")).unwrap());
    let model = model.with_key("config.json", "vocab_size", 1000.into());
    for (encoding, text) in [
        (encoding_rs::WINDOWS_1252, "Où est le café ? À côté, et c’est 3 €."),
        (encoding_rs::WINDOWS_1252, "It costs £5 or £6 or ¥900 for ½ a day."),
        (encoding_rs::WINDOWS_1250, "Dzień dobry. Gdzie się znajduje główna ulica? Proszę iść w stronę mostu."),
        (encoding_rs::WINDOWS_1251, "Где находится вокзал? Он за рекой."),
        (encoding_rs::SHIFT_JIS, "駅はどこですか。表の通りを右に曲がってください。"),
        (encoding_rs::GBK, "请问火车站在哪里？一直往前走就到了。"),
    ] {
        // What shows the encoding may come late.
        let rows = format!("text,note\n{}{text},\n", format!("a,{}\n", "x".repeat(9000)).repeat(10));
        let (found, expected) = (model.load_named("a.csv", encoding.encode(&rows).0), model.load_named("a.csv", &rows));
        assert_eq!(found.unwrap(), expected.unwrap(), "{}", encoding.name());
    }
    assert_refused(model.load_named("a.txt", b"Jak dlouh\xfd je ten ve\xe8er"), "too few letters show whether");
    let late = [&b"caf\xe9\n"[..], "x".repeat(1 << 20).as_bytes(), b"\n\x81"].concat();
    assert_refused(model.load_named("a.txt", late), "line 3: this is neither UTF-8 nor windows-1252");
}

#[cfg(all(feature = "parquet", feature = "xlsx"))]
#[test]
fn what_pyarrow_and_openpyxl_wrote_is_read() {
    let model = Model::decoder();
    let load = |name: &str| model.load_named(name, std::fs::read(recorded("formats").join(name)).unwrap());
    let parquet = ["none", "snappy", "gzip", "brotli", "lz4", "zstd"].map(|codec| format!("{codec}.parquet"));
    for name in parquet.iter().map(String::as_str).chain(["stream.arrow", "file.arrow", "sheets.xlsx"]) {
        assert_eq!(load(name).unwrap(), model.load(LINES).unwrap(), "{name}");
    }
    let answers: Vec<_> = load("numbers.xlsx").unwrap().iter().map(marked).collect();
    let typed = ["42", "007", "1.50", "1.25", "5%", "0.3", "2024-05-03", "true"];
    assert_eq!(answers, typed.map(|answer| format!("<s>q« {answer}</s>»")));
    assert_refused(load("twins.xlsx"), "could be those of the sheets `May`, `June`");
    assert_refused(load("error.xlsx"), "row 2: cell 2 holds the error #DIV/0!");
    let long = &load("long.parquet").unwrap()[0];
    assert!(long.input_ids.iter().copied().eq((0..3000).map(|id| id % 100)));
}

#[cfg(feature = "parquet")]
#[test]
fn a_class_label_is_learned_by_its_name() {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};

    let columns: [(_, ArrayRef); 2] = [
        ("question", Arc::new(StringArray::from(vec!["a", "b"]))),
        ("answer", Arc::new(Int64Array::from(vec![1, -1]))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let noted = json!({"info": {"features": {"answer": {"names": ["no", "yes"], "_type": "ClassLabel"}}}});
    let noted = std::collections::HashMap::from([("huggingface".to_owned(), noted.to_string())]);
    let schema = Arc::new(batch.schema_ref().as_ref().clone().with_metadata(noted));
    let mut stream = arrow_ipc::writer::StreamWriter::try_new(Vec::new(), &schema).unwrap();
    let mut table = parquet::arrow::ArrowWriter::try_new(Vec::new(), schema, None).unwrap();
    stream.write(&batch).unwrap();
    table.write(&batch).unwrap();
    for (name, contents) in [("a.arrow", stream.into_inner().unwrap()), ("a.parquet", table.into_inner().unwrap())] {
        assert_eq!(Model::decoder().show_file(name, contents), "<s>a« yes</s>»");
    }
}

#[cfg(feature = "parquet")]
#[test]
fn a_class_label_is_the_models_class_of_that_name() {
    use std::sync::Arc;

    use arrow_array::types::Int64Type;
    use arrow_array::{ArrayRef, Int64Array, ListArray, RecordBatch, StringArray};

    let table = |text: (&str, &str), label: ArrayRef, feature: Value| {
        let text = (text.0, Arc::new(StringArray::from(vec![text.1])) as ArrayRef);
        let batch = RecordBatch::try_from_iter([text, ("label", label)]).unwrap();
        let noted = json!({"info": {"features": {"label": feature}}});
        let noted = std::collections::HashMap::from([("huggingface".to_owned(), noted.to_string())]);
        let schema = Arc::new(batch.schema_ref().as_ref().clone().with_metadata(noted));
        let mut table = parquet::arrow::ArrowWriter::try_new(Vec::new(), schema, None).unwrap();
        table.write(&batch).and_then(|()| table.into_inner()).unwrap()
    };
    let file = table(("text", "10"), Arc::new(Int64Array::from(vec![0])), json!({"names": ["yes", "no"]}));
    let class = |names| crate::bert::classifier(names).load_named("a.parquet", &file).unwrap()[0].class;
    assert_eq!([class(&["NO", "YES"]), class(&["bad", "good"])], [Some(1), Some(0)]);

    let tags = Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>([Some([Some(0), Some(1)])]));
    let file = table(("tokens", r#"["10", "11"]"#), tags, json!({"feature": {"names": ["I-PER", "O"]}}));
    assert_eq!(crate::bert::tagger().load_named("a.parquet", file).unwrap()[0].labels, [None, Some(2), Some(0), None]);
}
