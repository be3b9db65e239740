//! Every setting that is one field of a [`TrainConfig`].

use candle_zero_models::{LoraOptions, Sampling};
use candle_zero_train::{Answerer, DataOptions, TrainConfig};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, value_parser};
use serde_json::Value;

use super::table::{Field, Setting, help, set, settings};
use super::values::{DTYPES, name, one_of, one_or_list, size};

/// Those of `train` that `evaluate` and `predict` both take.
const OF_INFERENCE: &str = "generation_max_length max_length prompt_column text_column ignore_columns task cache_dir \
    chat_template chat_template_kwargs stage shard_group_size expert_parallel_size prefetch memory_limit offload_param \
    offload_share offload_first_layers nvme_path tile_tokens tile_rows quantize no_double_quant adapter";
/// Those for the right answers, which only `evaluate` reads.
const OF_SCORES: &str = "predict_with_generate response_column label_column mlm_probability";

pub fn of_command(command: &str) -> Vec<Setting> {
    let of_train: &[fn() -> Vec<Setting>] =
        &[run, answers, objective, sampling, data, chat, step, memory, optimizer, lora, checkpoints, additions];
    let of_bench: &[fn() -> Vec<Setting>] = &[objective, step, memory, optimizer, lora];
    let (groups, names): (_, &[&str]) = match command {
        "train" | "plan" => (of_train, &[]),
        "bench" => (of_bench, &[]),
        "evaluate" => (of_train, &[OF_INFERENCE, OF_SCORES]),
        "predict" => (of_train, &[OF_INFERENCE]),
        "generate" | "chat" => (of_train, &["chat_template chat_template_kwargs quantize no_double_quant adapter"]),
        _ => return Vec::new(),
    };
    let is_taken =
        |own: &Setting| names.iter().flat_map(|list| list.split_whitespace()).any(|name| own.flag.get_id() == name);
    groups.iter().flat_map(|group| group()).filter(|own| names.is_empty() || is_taken(own)).collect()
}

settings! { run, "Run":
    /// Start from random weights; the folder needs only config.json
    from_scratch => from_scratch;
    /// Passes over the data
    num_train_epochs "N" => epochs;
    /// Train for this many steps, in place of a number of epochs
    max_steps "N" => max_steps;
    /// The type of the saved weights
    save_dtype "DTYPE" => save_dtype or "the one trained in; f32 for an adapter";
    /// Evaluate every so many steps, and not only after the last
    eval_steps "N" => eval_steps;
    /// Evaluate after each epoch
    eval_each_epoch => eval_each_epoch;
    /// Evaluate before the first step too
    eval_on_start => eval_on_start;
    /// NEFTune: add noise of this strength to the embeddings, such as 5
    neftune_noise_alpha "ALPHA" => regularization.noise_alpha;
    /// Spread this share of each label's probability over all outputs
    label_smoothing_factor "SHARE" => regularization.label_smoothing;
}

settings! { answers, "Written answers":
    /// In an evaluation, also write greedy answers, and score them by exact match and ROUGE
    predict_with_generate => predict_with_generate;
    /// The most tokens of an answer
    generation_max_length "TOKENS" => generation_max_length or Answerer::MAX_NEW_TOKENS, visible_alias("max-new-tokens");
}

settings! { objective, "Objective":
    /// What the model is trained for; the others than sft have TRL's losses, defaults and metrics
    objective "OBJECTIVE" => alignment.objective;
    /// How near the model stays to its reference; for orpo the weight of the odds, and for distill the teacher's share
    beta "X" => alignment.beta or "0.1; 0.5 for distill; 0 for grpo";
    /// The form of the loss of dpo or of grpo
    loss_type "TYPE" => alignment.loss_type or "sigmoid; dapo";
    /// For kto: the weight of the answers whose label is true
    desirable_weight "X" => alignment.desirable_weight or 1;
    /// For kto: that of the others
    undesirable_weight "X" => alignment.undesirable_weight or 1;
    /// Run the reference over all rows first, so that it takes no memory in training
    precompute_ref_log_probs => alignment.precompute_ref_log_probs;
    /// For distill: a model with the same vocabulary
    teacher_model "DIR_OR_HUB_ID" => alignment.teacher_model, alias("teacher-model-name-or-path");
    /// Hold the teacher in 4 bits
    teacher_quantize "FORMAT" => alignment.teacher_quantize or "as it is stored";
}

settings! { sampling, "GRPO":
    /// exact[:COLUMN], regex:PATTERN, length:TOKENS, model:DIR_OR_HUB_ID or program:COMMAND; several are added up
    reward_funcs "REWARD" => alignment.rewards, num_args(1..);
    /// A factor for each reward
    reward_weights "X" => alignment.reward_weights or "1 each", num_args(1..), value_delimiter(','), allow_negative_numbers(true);
    /// What a program may take for a step's completions
    reward_timeout "SECONDS" => alignment.reward_timeout or 600;
    /// Whose standard deviation the advantages are divided by
    scale_rewards "SCOPE" => alignment.scale_rewards or "group";
    /// Completions for each prompt; the batch size counts completions
    num_generations "N" => alignment.num_generations or 8;
    /// The most tokens of a completion
    max_completion_length "TOKENS" => alignment.max_completion_length or 512;
    /// What the logits are divided by
    temperature "X" => alignment.temperature or 1;
    /// Sample among so many of the likeliest tokens
    top_k "N" => alignment.top_k or "all";
    /// Sample among the likeliest tokens that have this share of the probability
    top_p "SHARE" => alignment.top_p or 1;
    /// The most completions that a rank samples at once
    max_num_seqs "N" => alignment.max_num_seqs or Sampling::MAX_SEQUENCES;
}

settings! { data, "Data":
    /// Split plain text into rows of this many tokens, and cut other rows to it
    max_length "TOKENS" => data_options.max_length or "the model's limit";
    /// Fill each row with samples up to --max-length; they do not see each other
    packing => packing;
    /// The column of the prompts, if it has no usual name
    prompt_column "NAME" => data_options.prompt_column;
    /// The column of the responses, if it has no usual name
    response_column "NAME" => data_options.response_column;
    /// The column of the text, if it has no usual name; two for a classifier of pairs, and two or more to train embeddings
    text_column "NAME" => data_options.text_columns as one_or_list, value_delimiter(',');
    /// The column of a classifier's labels, if it has no usual name
    label_column "NAME" => data_options.label_column;
    /// Columns, and keys of messages, that are not needed; any other that is not used stops the run
    ignore_columns "NAME" => data_options.ignored_columns as one_or_list, value_delimiter(',');
    /// What an encoder such as BERT learns
    task "TASK" => additions.task or "what its configuration's `architectures` says";
    /// Make an encoder a classifier with these classes
    labels "NAME" => additions.labels as one_or_list or "for a new one, the data's", value_delimiter(','), value_parser(name);
    /// The share of words that BERT predicts
    mlm_probability "SHARE" => data_options.mask_share or DataOptions::MASK_SHARE;
    /// Rows to evaluate on after the last step, given as --data is
    eval_data "FILE" => eval_data as one_or_list, num_args(1..);
    /// Hold out this share of --data to evaluate on, such as 0.05
    eval_share "SHARE" => eval_share;
    /// Keep the tokens here for later runs
    cache_dir "DIR" => data_options.cache_dir or "for large files, ~/.cache/candle-zero/tokens";
}

settings! { chat, "Chats":
    /// A Jinja template in place of the model's, or none to join prompt and completion as they are
    chat_template "FILE|none" => data_options.chat_template, alias("chat-template-path");
    /// Variables for the chat template, such as '{"enable_thinking": false}'
    chat_template_kwargs "JSON" => data_options.chat_template_kwargs;
}

settings! { step, "Step":
    /// What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights
    stage "STAGE" => zero.stage;
    /// Shard within groups of so many consecutive ranks, and replicate across them
    shard_group_size "RANKS" => zero.shard_group_size or "all ranks";
    /// Groups of so many consecutive ranks share out the experts; every rank still reads rows of its own
    expert_parallel_size "RANKS" => zero.expert_parallel;
    /// Add the configuration's loss for balancing the experts' load, taken over the global batch
    router_aux_loss => model_options.router_aux_loss;
    /// Multiply in FP8 in every linear layer but heads and routers; it needs a Hopper GPU, and the CPU imitates it
    fp8 => zero.fp8;
    /// Blocks that are gathered ahead of the running one at stage 3
    prefetch "BLOCKS" => zero.prefetch, value_parser(value_parser!(usize));
    /// Rows in one forward pass of one rank; bench takes the workload's
    per_device_train_batch_size "ROWS" => batch_size;
    /// Forward passes of each rank in one step; bench takes the workload's
    gradient_accumulation_steps "N" => accumulation;
    /// Take so many of those through each layer while its weights are present, so that weights and gradients travel once
    accumulate_by_layer "N" => zero.accumulate_by_layer or "as many as fit, where anything travels";
    /// What gradients are rounded to on their way to other ranks or to the host's sum: f32 or bf16
    reduce_dtype "DTYPE" => zero.reduce_dtype, value_parser(one_of(&DTYPES[..2]));
    /// Replaces every dropout rate of the model's configuration
    dropout "P" => model_options.dropout;
    /// Tensors not to train, by parts of their names: embed_tokens, layers.0, layers.*.mlp
    freeze "PATTERN" => zero.freeze, value_delimiter(',');
    /// Keys the order of the rows, dropout and random weights
    seed "SEED" => zero.seed, value_parser(value_parser!(u64));
    /// Write one step's timeline for Perfetto to this file, and print where its time went
    profile "FILE" => profile;
}

// Scripts written for transformers give its switches a value.
settings! { memory, "Memory":
    /// Pick the fastest stage, recompute, offload and micro-batch that fit, with the same global batch
    auto => auto;
    /// What a GPU rank may allocate, or on the CPU the process may take, such as 24GiB
    memory_limit "SIZE" => zero.memory_limit, value_parser(size);
    /// The host memory to plan for
    host_memory_limit "SIZE" => host_memory_limit or "the machine's", value_parser(size);
    /// Where master weights, moments and gradient shards are kept
    offload_optimizer "PLACE" => zero.offload_optimizer;
    /// Where the weights' shards are kept
    offload_param "PLACE" => zero.offload_weights;
    /// The share of the model that is offloaded, counted from its last layer
    offload_share "SHARE" => zero.offload_share;
    /// Count that share from the first layer, which suits an encoder with long inputs
    offload_first_layers => zero.offload_first_layers;
    /// Keep the GPU out of the update of state in host memory, of which half is otherwise pinned for it
    host_only_update => zero.host_only_update;
    /// An existing folder for offload to disk; nothing is left in it
    nvme_path "DIR" => zero.disk_folder;
    /// Recompute: keep only each block's input, and run it again for its backward
    gradient_checkpointing "BOOL" => zero.recompute,
        action(ArgAction::Set), num_args(0..=1), default_missing_value("true"), value_parser(BoolishValueParser::new());
    /// Recompute only the first N layers
    recompute_layers "N" => zero.recompute_layers;
    /// Recompute, but keep attention's output, so that attention runs once
    keep_attention => zero.keep_attention;
    /// Recompute, and keep the layers' inputs in this place, or without a value in cpu, until their backward
    offload_activations "PLACE" => zero.offload_activations, num_args(0..=1), default_missing_value("cpu");
    /// Run the feed-forward network and the loss on N tokens at a time
    tile_tokens "N" => zero.tile_tokens;
    /// Gather, apply and reduce the embedding and the head N rows of the vocabulary at a time
    tile_rows "N" => zero.tile_rows;
    /// Groups of N ranks share each micro-batch's tokens, and count as one rank in the global batch
    sequence_parallel_size "N" => zero.sequence_parallel;
}

settings! { optimizer, "Optimizer":
    /// The peak rate; by default 0.000001 for dpo, kto, orpo and grpo, and 0.0001 for reward
    learning_rate "RATE" => zero.optimizer.learning_rate;
    /// Not applied to biases and norms
    weight_decay "X" => zero.optimizer.weight_decay;
    /// A rate or decay for the tensors that a pattern names; repeat it for more, of which the later wins
    param_group "PATTERN:lr=X,weight_decay=Y" => zero.optimizer.groups;
}

settings! { lora, "LoRA":
    /// Freeze the model, and train a LoRA adapter of this rank
    lora_r "R" => additions.lora.rank, alias("lora-rank");
    /// The adapter's output is scaled by alpha / r
    lora_alpha "ALPHA" => additions.lora.alpha or LoraOptions::ALPHA;
    /// Dropout on the adapter's input
    lora_dropout "P" => additions.lora.dropout or "none";
    /// Scale the adapter's output by alpha over the root of r
    use_rslora => additions.lora.use_rslora;
    /// DoRA: train the lengths of the adapted weights' rows apart from their directions
    use_dora => additions.lora.use_dora;
    /// Hold the frozen base in 4 bits
    quantize "FORMAT" => additions.quantize.format or "as it is stored, or as its adapter was trained";
    /// Keep the scales of a base in NF4 in 32 bits, not in 8
    no_double_quant => additions.quantize.no_double_quant;
    /// The linear layers to adapt, such as q_proj,v_proj, or all-linear
    lora_target_modules "NAME" => additions.lora.target_modules or "PEFT's for the family",
        value_delimiter(','), num_args(1..), value_parser(name);
    /// Modules to train whole and save with the adapter, such as lm_head
    lora_modules_to_save "NAME" => additions.lora.modules_to_save, value_delimiter(','), num_args(1..), value_parser(name);
}

settings! { checkpoints, "Checkpoints":
    /// Write OUTPUT_DIR/checkpoint-STEP every so many steps, and after the last
    save_steps "N" => save_steps;
    /// Save a checkpoint after each epoch
    save_each_epoch => save_each_epoch;
    /// Keep only so many checkpoints, always with the newest and the best
    save_total_limit "N" => save_total_limit or "all";
    /// Go on from the newest complete checkpoint in the output folder, or start afresh if there is none
    resume => resume;
    /// Write the model of the best evaluation, not that of the last step
    load_best_model_at_end "BOOL" => load_best_model_at_end,
        action(ArgAction::Set), num_args(0..=1), default_missing_value("true"), value_parser(BoolishValueParser::new());
    /// What says which evaluation is the best
    metric_for_best_model "METRIC" => metric_for_best_model or candle_zero_train::BestMetric::default().value();
    /// End the run after so many evaluations in a row that are no better than the best
    early_stopping_patience "N" => early_stopping_patience;
}

settings! { additions, "Additions to the model":
    /// A PEFT adapter to put on the model, which train goes on training
    adapter "DIR_OR_HUB_ID" => additions.adapter;
    /// Tokens to add to the tokenizer, the embedding and the head
    add_tokens "TOKEN" => additions.tokens, value_delimiter(','), value_parser(name);
    /// The same for tokens that decoding leaves out, such as a chat template's markers
    add_special_tokens "TOKEN" => additions.special_tokens, value_delimiter(','), value_parser(name);
}
