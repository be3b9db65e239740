//! The table of `docs/models.md` says what these tests show.

use crate::refused::REFUSED;

/// `tests/suite/stock.rs` holds these to PyTorch's whole runs.
const THROUGH_THE_COMMAND: [&str; 9] =
    ["gemma2", "gemma3", "llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "t5"];

fn table() -> String {
    let is_model =
        |name: &&&str| !name.starts_with("quantized_") && !["with_tracing", "llama2_c_weights"].contains(name);
    let mut rows: Vec<(usize, String)> = Vec::new();
    for name in candle_zero_transformers::MODEL_MODULES.iter().filter(is_model) {
        let cases = || crate::text::CASES.iter().chain(crate::media::cases()).filter(|case| case.module() == *name);
        let (group, status) = match REFUSED.iter().find(|(module, ..)| module == name) {
            _ if THROUGH_THE_COMMAND.contains(name) || cases().any(|case| case.record().exists()) => {
                (0, "matches PyTorch".to_owned())
            }
            _ if cases().next().is_some() => (1, "trains".to_owned()),
            Some((_, reason, _)) => (2, format!("refused: {reason}")),
            None => (3, "untested".to_owned()),
        };
        rows.push((group, format!("| `{name}` | {status} |\n")));
    }
    rows.sort();
    assert!(rows.iter().filter(|(group, _)| *group < 2).count() >= 25);
    rows.into_iter().map(|(_, row)| row).collect()
}

#[test]
fn the_documented_table_is_what_the_tests_show() {
    const HEADER: &str = "| Module | Status |\n| --- | --- |\n";
    let (path, table) = ("docs/models.md", table());
    let page = std::fs::read_to_string(path).unwrap();
    let (before, documented) = page.split_once(HEADER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, [before, HEADER, &table].concat()).unwrap();
    }
    assert!(documented == table, "{path} is out of date: run this test with UPDATE_DOCS=1");
}
