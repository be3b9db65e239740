//! TensorBoard's events and the report. `tests/check_with_tensorboard.py` has TensorBoard itself read the events.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::support::*;

/// The records of each event file, oldest first.
fn event_files(output: &Path) -> Vec<Vec<Vec<u8>>> {
    let mut paths: Vec<_> = fs::read_dir(output.join("runs")).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let records = |path| {
        let bytes = fs::read(path).unwrap();
        // The first record's length and that length's checksum, as TensorBoard's own writer has them.
        assert_eq!(bytes[..12], [24, 0, 0, 0, 0, 0, 0, 0, 0xa3, 0x7f, 0x4b, 0x22]);
        let mut rest = &bytes[..];
        let next = || {
            let len = u64::from_le_bytes(*rest.first_chunk()?) as usize;
            Some(rest.split_off(..len + 16).unwrap()[12..12 + len].to_vec())
        };
        std::iter::from_fn(next).collect()
    };
    paths.iter().map(records).collect()
}

fn scalar(record: &[u8], tag: &str) -> Option<f32> {
    let start = record.windows(tag.len()).position(|bytes| bytes == tag.as_bytes())? + tag.len() + 1;
    Some(f32::from_le_bytes(*record[start..].first_chunk()?))
}

#[test]
fn events_have_the_numbers_of_the_metrics() {
    let data = case("llama").join("train.jsonl");
    let flags = format!("--max-steps 3 --ranks 2 --warmup-steps 2 --eval-data {}", data.display());
    let trained = Trained::new(&case("llama"), &data, &flags);
    let [records] = &event_files(trained.folder.path())[..] else { panic!("each rank wrote events") };
    for (field, tag) in [("loss", "train/loss"), ("learning_rate", "train/learning_rate"), ("eval_loss", "eval/loss")] {
        let expected: Vec<_> = trained.metrics.iter().map(|line| line[field].as_f64().map(|x| x as f32)).collect();
        assert_eq!(records[2..].iter().map(|record| scalar(record, tag)).collect::<Vec<_>>(), expected, "{tag}");
    }
}

#[test]
fn the_report_stands_alone_and_keeps_html_as_text() {
    let folder = TempDir::new().unwrap();
    let [model, data] = ["<script>model", "\"><img src=x onerror=alert(1)>.jsonl"].map(|name| folder.path().join(name));
    let mut config = read_json(case("llama").join("config.json"));
    config["vocab_size"] = 1024.into();
    fs::rename(case_with_config("llama", &config).keep(), &model).unwrap();
    fs::copy("candle-zero-train/tests/data/recorded/tokenizer.json", model.join("tokenizer.json")).unwrap();
    fs::write(&data, r#"{"text": "<img src=x> private words"}"#).unwrap();
    let trained = Trained::new(&model, &data, "--from-scratch --max-steps 3 --learning-rate 0.00123");
    let page = fs::read_to_string(trained.folder.path().join("report.html")).unwrap();
    for text in
        ["&lt;script&gt;model", "&quot;&gt;&lt;img src=x", "All 3 steps", "<dd>0.00123</dd>", "<th>optimizer</th>"]
    {
        assert!(page.contains(text), "{text}: {page}");
    }
    // The folder may be published, so no sample is in it, even as text.
    for markup in ["<script", "<img", "<link", "href=", "url(", "NaN", "private words"] {
        assert!(!page.contains(markup), "{markup}: {page}");
    }
    assert_eq!(page.matches("<circle").count(), 4 * 3);
    assert!(page.contains("<rect class=\"device\" height=\"1\" width=\"100.0\"/>"), "{page}");
}

#[test]
fn a_run_that_fails_leaves_a_report() {
    let (model, output) = (case("llama"), TempDir::new().unwrap());
    let flags = "--max-steps 100 --learning-rate 1e30 --per-device-train-batch-size 1";
    assert_eq!(run(&mut train_command(&model, &model.join("train.jsonl"), output.path(), flags)).code, Some(1));
    let steps = read_lines(output.path().join("metrics.jsonl")).len();
    let page = fs::read_to_string(output.path().join("report.html")).unwrap();
    assert!(steps > 1 && page.contains(&format!("Step {steps} of 100")) && !page.contains("NaN"), "{page}");
}

#[test]
fn a_resumed_run_tells_tensorboard_where_it_starts_and_reports_all_steps() {
    let (model, output) = (case("llama"), TempDir::new().unwrap());
    let train = |flags| run(&mut train_command(&model, &model.join("train.jsonl"), output.path(), flags)).success();
    train("--max-steps 2 --save-steps 2");
    train("--max-steps 3 --resume");
    let files = event_files(output.path());
    assert_eq!(files.iter().map(Vec::len).collect::<Vec<_>>(), [2 + 2, 2 + 1]);
    // The step is 3, and the session's status is START.
    assert!(files[1][1].ends_with(&[0x10, 3, 0x3a, 2, 0x08, 1]), "{:?}", files[1][1]);
    assert_eq!(fs::read_to_string(output.path().join("report.html")).unwrap().matches("<circle").count(), 4 * 3);
}

#[test]
fn files_that_cannot_be_written_cost_a_notice_and_not_the_run() {
    let (model, output) = (case("llama"), TempDir::new().unwrap());
    fs::write(output.path().join("runs"), "the user's own").unwrap();
    let exit = run(&mut train_command(&model, &model.join("train.jsonl"), output.path(), "--max-steps 3")).success();
    assert_eq!(exit.stderr.matches("the run is not affected").count(), 1, "{}", exit.stderr);
}
