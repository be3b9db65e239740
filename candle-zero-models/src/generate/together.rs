//! Writes many answers at once: their prompts fill a cache, and then each step adds a token to every answer.

use candle_core::Result;
use candle_zero_kernels::{Replay, Span};
use candle_zero_layers::{KeyCache, Pass, Tokens};

use super::{Answer, Draws, Pace, Sampling};
use crate::networks::DecoderOnly;

/// Prompts run together up to so many tokens, at which products are at full speed.
const PROMPT_TOKENS: usize = 8192;
/// The cache has room for so many tokens of each answer at first, and then doubles.
const FIRST_ROOM: usize = 1024;

pub(super) struct Together<'a> {
    pub network: &'a DecoderOnly,
    pub pace: Pace<'a>,
    pub sampling: &'a Sampling,
}

impl Together<'_> {
    pub fn write(&self, answers: &mut [Answer]) -> Result<()> {
        let (Self { network, pace, sampling }, count) = (self, answers.len());
        // A prompt's last token is the first step's.
        let (mut prompts, mut starts, mut prompt_rows) = (Vec::<&[u32]>::new(), Vec::new(), 0);
        for prompt in answers.iter().map(|answer| &answer.request.prompt[..answer.request.prompt.len() - 1]) {
            if prompts.last() != Some(&prompt) {
                prompts.push(prompt);
                prompt_rows += prompt.len();
            }
            starts.push((prompt_rows - prompt.len(), prompt.len()));
        }
        let most = answers.iter().map(|answer| answer.limit).fold(1, usize::max);
        let mut room = most.min(FIRST_ROOM);
        let mut cache = KeyCache::new(prompt_rows + room * count);
        self.fill(&cache, &prompts)?;

        // An answer that is complete reads nothing but the token that it is given.
        let spans = |answers: &[Answer]| {
            let span = |(index, (answer, &(start, length))): (usize, (&Answer, &(usize, usize)))| Span {
                prompt_start: start as u32,
                prompt_length: if answer.is_open { length as u32 } else { 0 },
                own_start: (prompt_rows + index) as u32,
                own_length: if answer.is_open { answer.tokens.len() as u32 + 1 } else { 1 },
            };
            Vec::from_iter(answers.iter().zip(&starts).enumerate().map(span))
        };
        let (longest, split) =
            (prompts.iter().map(|prompt| prompt.len()).fold(0, usize::max), network.split.unshared());
        let (device, mut step) = (pace.engine.device(), 0);
        let (draws, mut replay) = (Draws::new(count, device)?, Replay::default());
        let mut tokens = Tokens::of_step(&cache, &spans(answers), longest + room, &split)?;
        while pace.goes_on(answers)? {
            if step == room && room < most {
                (replay, room) = (Replay::default(), most.min(2 * room));
                cache = cache.grown(prompt_rows + room * count)?;
                tokens = Tokens::of_step(&cache, &spans(answers), longest + room, &split)?;
            }
            let last = |answer: &Answer| answer.tokens.last().or(answer.request.prompt.last()).copied();
            tokens = tokens.advanced(&Vec::from_iter(answers.iter().filter_map(last)), &spans(answers))?;
            draws.set_keys(answers)?;
            let work = || draws.run(&network.head.logits(&network.hidden(Pass::new(&tokens))?)?, sampling);
            if pace.is_free { replay.run(device, work) } else { work() }?;
            draws.hand_out(answers, sampling, pace.engine.dtype())?;
            step += 1;
        }
        Ok(())
    }

    fn fill(&self, cache: &KeyCache, prompts: &[&[u32]]) -> Result<()> {
        let mut passes = Vec::<(usize, Vec<&[u32]>)>::new();
        for &prompt in prompts.iter().filter(|prompt| !prompt.is_empty()) {
            match passes.last_mut().filter(|(tokens, _)| tokens + prompt.len() <= PROMPT_TOKENS) {
                Some((tokens, own)) => {
                    *tokens += prompt.len();
                    own.push(prompt);
                }
                None => passes.push((prompt.len(), vec![prompt])),
            }
        }
        let (split, mut first) = (self.network.split.unshared(), 0);
        for turn in 0..self.pace.turns(passes.len())? {
            let tokens = match passes.get(turn) {
                Some((_, own)) => Tokens::new(own, &split)?.into_cache(cache, first),
                None => Tokens::new(&[[0]], &split)?,
            };
            first += tokens.ids().len();
            self.network.hidden(Pass::new(&tokens))?;
        }
        Ok(())
    }
}
