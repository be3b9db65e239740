//! GRPO on completions that it samples, and its rewards.

use std::fs;
use std::sync::{Arc, Mutex};

use candle_core::{Result, bail};
use candle_zero::Group;
use candle_zero_train::{ObjectiveKind, Reward, TrainConfig, Trainer};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::folder;
use crate::reference::{RECIPE, layout};
use crate::resume::output::{Output, assert_same_run, cut_back};
use crate::support::*;
use crate::training::Data;

const GRPO: &str = "--objective grpo --num-generations 4 --max-completion-length 10 --num-train-epochs 1";

/// A case of `tests/reference/cases` that reads the objectives' words.
pub fn with_tokenizer(name: &str) -> TempDir {
    let model = case_with_config(name, &read_json(case(name).join("config.json")));
    let mut tokenizer = read_json(folder("grpo").join("tokenizer.json"));
    tokenizer["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64() < Some(50));
    fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::copy(folder("grpo").join("tokenizer_config.json"), model.path().join("tokenizer_config.json")).unwrap();
    model
}

fn prompts() -> Data {
    let row = |row: Value| json!({ "prompt": row["prompt"], "answer": "w8" });
    Data::new(&Vec::from_iter(read_lines(folder("grpo").join("train.jsonl")).into_iter().map(row)))
}

fn output(data: &Data, flags: &str) -> Output {
    let flags = format!("{RECIPE} {GRPO} {flags}");
    Output { folder: TempDir::new().unwrap(), model: folder("grpo"), data: data.path(), flags }
}

fn assert_same_samples(flags: &str, layouts: &[String]) {
    let (data, scorer) = (prompts(), folder("reward"));
    let rewards = format!("--reward-funcs regex:w1 length:4 model:{} --reward-weights 1 0.5 2", scorer.display());
    let train = |flags: &str| {
        output(&data, &format!("{rewards} --beta 0.1 --top-k 60 --top-p 0.9 --temperature 1.2")).finish(flags)
    };
    let expected = train(&layout(0, 1, false, false));
    for layout in layouts {
        let actual = train(&format!("{flags} {layout}"));
        for field in ["rewards/regex/mean", "completions/mean_length"] {
            assert_eq!(actual.series(field), expected.series(field), "{layout}: {field}");
        }
        for (field, tolerance) in [("grad_norm", 5e-5), ("reward", 1e-4)] {
            actual
                .series(field)
                .into_iter()
                .zip(expected.series(field))
                .for_each(|(one, other)| assert_close(one, other, tolerance, layout));
        }
        assert_weights(
            &actual.weights(),
            &expected.weights(),
            &read_tensors(folder("grpo").join("model.safetensors")),
            layout,
        );
    }
    assert_ne!(
        train("--per-device-train-batch-size 12 --ranks 1 --seed 7").series("reward"),
        expected.series("reward")
    );
}

#[test]
fn the_layout_changes_no_sample() {
    let offloaded =
        format!("{} --offload-param cpu --offload-optimizer cpu --max-num-seqs 5", layout(3, 1, true, false));
    assert_same_samples("", &[layout(3, 3, true, true), layout(2, 2, false, false), offloaded]);
}

#[test]
fn it_raises_its_reward_and_resumes_exactly() {
    let data = prompts();
    let flags = format!(
        "--reward-funcs regex:^w1 --learning-rate 1e-2 --num-train-epochs 4 --save-steps 20 --resume --eval-steps 1 --eval-data {}",
        data.path().display()
    );
    let output = output(&data, &format!("{} {flags}", layout(3, 2, false, false)));
    output.train("").success();
    let unbroken = output.copy().finish("");
    let rewards = unbroken.series("eval_reward");
    assert!(rewards[0] < 0.5 && rewards[31] > 0.8, "{rewards:?}");
    cut_back(&output, 20);
    assert_same_run(&output.finish(""), &unbroken, "resumed");
}

#[test]
fn a_prompt_and_its_completion_stay_within_the_length_limit() {
    let data = Data::new(&["w8 w9", &"w9 ".repeat(20)].map(|prompt| json!({ "prompt": prompt })));
    let flags = "--ranks 1 --per-device-train-batch-size 4 --max-length 6 --reward-funcs regex:never";
    let trained = output(&data, flags).finish("");
    assert!(trained.series("completions/mean_length").iter().all(|length| (1.0..=4.0).contains(length)));
    for notice in ["1 are left out", "step 1 learns nothing"] {
        assert!(trained.exit.stderr.contains(notice), "{}", trained.exit.stderr);
    }
}

/// Its rows are then those of stored completions, which follow TRL.
#[test]
fn a_closure_scores_the_completions_that_are_trained_on() -> Result<()> {
    let (data, output, seen) = (prompts(), TempDir::new()?, Arc::new(Mutex::new(Vec::new())));
    let mut config = TrainConfig::new(folder("grpo").to_str().unwrap(), data.path(), output.path());
    let record = Arc::clone(&seen);
    (config.ranks, config.batch_size, config.max_steps) = (2, 2, Some(1));
    (config.alignment.objective, config.alignment.num_generations) = (ObjectiveKind::Grpo, Some(4));
    config.alignment.max_completion_length = Some(6);
    config.alignment.rewards = vec![Reward::function("first", move |all| {
        if all.iter().any(|own| own.row["answer"] != "w8") {
            bail!("the row's columns are missing");
        }
        record.lock().unwrap().extend(all.iter().map(|own| (own.row["prompt"].clone(), own.tokens.to_vec())));
        Ok(all.iter().map(|own| own.tokens[0].into()).collect())
    })];
    let trainer = Trainer::new(config)?;
    Group::threads(2, |group| trainer.run(group, |_| {}))?;
    let (seen, metrics) = (seen.lock().unwrap(), read_lines(output.path().join("metrics.jsonl")));
    assert_eq!(metrics[0]["rewards/first/mean"], seen.iter().map(|own| f64::from(own.1[0])).sum::<f64>() / 4.0);

    // GRPO's gradient is the cross-entropy's, with each completion weighed by its advantage.
    let spec = candle_zero_models::ModelFolder::open(folder("grpo").to_str().unwrap(), true)?;
    let prompt = candle_zero_train::Tokenizer::open(&spec)?.prompt(None, seen[0].0.as_str().unwrap(), false)?;
    let (mean, tokens) = (metrics[0]["reward"].as_f64().unwrap(), seen.iter().map(|own| own.1.len()).sum::<usize>());
    let mut sum = Tensors::new();
    for (_, answer) in seen.iter() {
        let labels = Vec::from_iter(prompt.iter().map(|_| -100).chain(answer.iter().map(|&token| i64::from(token))));
        let row = Data::new(&[json!({ "input_ids": ([&prompt[..], answer].concat()), "labels": labels })]);
        let advantage = (f64::from(answer[0]) - mean) / (metrics[0]["reward_std"].as_f64().unwrap() + 1e-4);
        for (name, own) in first_gradients(&folder("grpo"), &row.path(), "--ranks 1").1 {
            let own = (own * (advantage * answer.len() as f64 / tokens as f64))?;
            sum.insert(name.clone(), sum.get(&name).map_or(Ok(own.clone()), |before| before + own)?);
        }
    }
    let expected = sum.values().map(|own| norm(own).powi(2)).sum::<f64>().sqrt();
    assert_close(metrics[0]["grad_norm"].as_f64().unwrap(), expected, 1e-4, "the gradient's norm");
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_program_that_fails_stalls_or_gives_no_number_stops_the_run_with_a_checkpoint() {
    let (data, scripts) = (prompts(), TempDir::new().unwrap());
    let (script, marks) = (scripts.path().join("score.sh"), scripts.path().join("calls"));
    let good =
        "while read -r line; do case $line in *'\"completion\":\"w1'*) echo '{\"reward\": 1}';; *) echo 0;; esac; done";
    let train = |output: &Output, third_call: &str| {
        fs::write(&marks, "").unwrap();
        let count = format!("echo >>{0}; if [ $(wc -l <{0}) = 3 ]; then {third_call}; exit; fi", marks.display());
        fs::write(&script, format!("{count}\n{good}\n")).unwrap();
        run(output.command("--resume --reward-funcs").arg(format!("program:sh {}", script.display())))
    };
    let flags = format!("{} --max-steps 4", layout(3, 2, false, false));
    let expected = output(&data, &flags).finish("--reward-funcs regex:^w1");
    for (third_call, timeout, cause) in [
        ("exit 3", 600, "exit status: 3"),
        ("exec sleep 600", 3, "--reward-timeout"),
        ("echo 1; echo high", 600, "line 2"),
        ("echo 1", 600, "1 numbers for 12"),
        ("yes 1", 600, "more than"),
    ] {
        let output = output(&data, &format!("{flags} --reward-timeout {timeout}"));
        let exit = train(&output, third_call);
        assert!(
            exit.code == Some(1) && exit.stderr.contains(cause) && exit.stderr.contains("program:sh"),
            "{}",
            exit.stderr
        );
        assert_eq!(output.checkpoints(), ["checkpoint-2"], "{}", exit.stderr);
        let exit = train(&output, good).success();
        assert_same_run(&Trained::of(output.folder, exit), &expected, cause);
    }
}

#[test]
fn a_trained_reward_model_starts_from_a_language_model_and_scores_for_grpo() {
    let pairs = folder("reward").join("train.jsonl");
    let scorer =
        Trained::new(&folder("dpo"), &pairs, "--objective reward --learning-rate 3e-3 --num-train-epochs 6 --ranks 2");
    assert!(scorer.series("accuracy").last() > Some(&0.9), "{:?}", scorer.series("accuracy"));
    assert_eq!(
        read_json(scorer.folder.path().join("config.json"))["architectures"],
        json!(["LlamaForSequenceClassification"])
    );
    assert!(scorer.weights().contains_key("score.weight") && !scorer.weights().contains_key("lm_head.weight"));
    let flags = format!("--max-steps 1 --reward-funcs model:{}", scorer.folder.path().display());
    assert!(output(&prompts(), &flags).finish("").series("reward_std")[0] > 0.0);
}

#[cfg(feature = "cuda")]
#[test]
fn a_gpu_samples_what_the_cpu_does() {
    assert_same_samples("--device cuda --dtype f32", &[layout(3, 1, false, false), layout(3, 2, true, true)]);
}

/// Every word of the model is spelled as one number, so each completion is that number.
#[test]
fn the_exact_reward_pays_for_a_number_of_any_size() {
    let (model, scratch) = (with_tokenizer("llama"), TempDir::new().unwrap());
    let (file, data) = (model.path().join("tokenizer.json"), scratch.path().join("a.jsonl"));
    let (mut tokenizer, factorial) = (read_json(&file), "15511210043330985984000000");
    for (answer, said, reward) in [
        (factorial, factorial, 1.0),
        (factorial, "15511210043330985984000001", 0.0),
        ("0.0000001", "0.0000001", 1.0),
        ("1e-7", "0.0000001", 1.0),
    ] {
        tokenizer["decoder"] =
            json!({ "type": "Replace", "pattern": { "Regex": ".+" }, "content": format!(" {said}") });
        fs::write(&file, tokenizer.to_string()).unwrap();
        fs::write(&data, format!("{{\"prompt\": \"w9\", \"answer\": {answer}}}")).unwrap();
        let flags = format!("{GRPO} --ranks 1 --per-device-train-batch-size 4 --reward-funcs exact");
        assert_eq!(Trained::new(model.path(), &data, &flags).series("reward"), [reward], "{answer} {said}");
    }
}

#[cfg(unix)]
#[test]
fn programs_and_closures_get_a_rows_numbers_whole() -> Result<()> {
    let (scratch, id, ones) = (TempDir::new()?, "9".repeat(30), json!(vec![1; 3000]));
    let (data, seen) = (scratch.path().join("a.jsonl"), scratch.path().join("seen"));
    let columns = format!(r#"{{"prompt":"w9","id":{id},"price":1.50,"cases":{ones}"#);
    fs::write(&data, format!("{columns}}}"))?;
    let mut config = TrainConfig::new(folder("grpo").to_str().unwrap(), &data, scratch.path().join("out"));
    (config.batch_size, config.max_steps) = (4, Some(1));
    (config.alignment.objective, config.alignment.num_generations) = (ObjectiveKind::Grpo, Some(4));
    config.alignment.max_completion_length = Some(2);
    let row = json!({ "prompt": "w9", "id": id, "price": 1.5, "cases": ones });
    config.alignment.rewards = vec![
        Reward::function("same", move |all| Ok(all.iter().map(|own| (json!(own.row) == row).into()).collect())),
        format!("program:sh -c 'tee {} | sed s/.*/0/'", seen.display()).parse().unwrap(),
    ];
    let trainer = Trainer::new(config)?;
    Group::threads(1, |group| trainer.run(group, |metrics| assert_eq!(metrics.scores["reward"], 1.0)))?;
    assert_eq!(Vec::from_iter(fs::read_to_string(seen)?.lines().map(|line| line.starts_with(&columns))), [true; 4]);
    Ok(())
}
