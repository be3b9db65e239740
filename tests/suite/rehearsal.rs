//! What tells of many ranks before they run: `bench --rehearse`, and `doctor`'s checks.

use serde_json::json;

use crate::accumulation::bench;
use crate::bad_input::assert_refusal;
use crate::support::*;

#[test]
fn a_rehearsal_sends_what_rank_0_sends() {
    for flags in
        ["", "--stage 0", "--stage 1", "--shard-group-size 2", "--reduce-dtype bf16 --accumulate-by-layer 1", "--fp8"]
    {
        let [real, rehearsed] = ["--ranks 4", "--rehearse 4"]
            .map(|how| bench("llama", json!({ "accumulate": 2 }), &format!("{how} {flags}")).success());
        assert_eq!(rehearsed.json()["bytes_sent"], real.json()["bytes_sent"], "{flags}");
        assert!(
            rehearsed.json()["rehearsal"] == true
                && rehearsed.json()["loss"].is_null()
                && real.json()["rehearsal"] == false
        );
        assert!(rehearsed.stderr.contains("a rehearsal"), "{}", rehearsed.stderr);
    }
}

/// Only the least time is certain.
#[test]
fn a_rehearsed_step_takes_at_least_the_time_of_its_bytes_on_the_slowest_link() {
    for flags in ["--link-gbps 0.002", "--ranks-per-host 2 --host-link-gbps 0.001"] {
        let result = bench("llama", json!({}), &format!("--rehearse 4 {flags}")).success().json();
        let [seconds, planned, bytes] =
            ["step_s", "planned_step_s", "bytes_sent"].map(|key| result[key].as_f64().unwrap());
        assert!(seconds > 0.95 * bytes / 2e6 && planned > 0.95 * bytes / 2e6, "{result}");
    }
    assert_refusal(&bench("qwen3_moe", json!({}), "--rehearse 4 --expert-parallel-size 2"), &["--rehearse", "expert"]);
}

#[test]
fn auto_shards_within_hosts_where_the_links_between_them_are_slow() {
    let model = case_with_config("llama", &read_json("benches/peers/workloads.json")["llama-8b"]["config"]);
    let flags = |rate: &str| {
        let mut plan = command();
        plan.args("plan --device cuda --json --auto --memory-limit 60GiB --ranks 16 --ranks-per-host 8".split(' '));

        plan.arg("--model").arg(model.path()).args(["--host-memory-limit", "16GiB", "--link-gbps", "300"]);
        let plan = run(plan.args(["--host-link-gbps", rate])).success().json();
        (plan["flags"].as_str().unwrap().to_owned(), plan["step_s"].as_f64().unwrap())
    };
    let (slow, fast) = (flags("0.5"), flags("50"));
    assert!(slow.0.contains("--shard-group-size 8") && slow.1 > fast.1, "{slow:?}, {fast:?}");
}

#[test]
fn doctor_measures_and_compares_several_ranks() {
    let report = run(command().args(["doctor", "--device", "cpu", "--ranks", "3"])).success().stdout;
    for words in
        ["all-gather", "reduce-scatter", "GB/s from each of 3 ranks", "give --link-gbps", "at stages 0 to 3", "cores"]
    {
        assert_eq!(report.matches(words).count(), if words.starts_with("GB") { 3 } else { 1 }, "{words}: {report}");
    }
}
