//! The benefit network predicts what a set of indexes does for a statement.
//!
//! Attention over the clauses summarizes the statement. Each index that the statement could use is encoded against that
//! summary, and a GRU reads the indexes in the order of their tables. A batch holds sets of one length, so nothing is
//! padded.

use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::nn::gru::{Gru, GruConfig};
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::{log_sigmoid, sigmoid};
use neural::Mlp;

use crate::features::{PAIR_WIDTH, TOKEN_WIDTH, TOKENS};

const WIDTH: usize = 48;
const HEADS: usize = 4;
/// The logarithm of a ratio is predicted within these bounds.
const LOG_RATIOS: [f64; 2] = [-16.0, 3.0];
/// The loss gives this weight to the error in a ratio's logarithm. The ratio decides between indexes, and its logarithm
/// between an index and a better one.
const LOG_WEIGHT: f64 = 0.25;
/// A ratio is capped at this value when errors are computed, or one slowdown would dwarf every gain.
pub const WORST_RATIO: f64 = 2.0;

#[derive(Module, Debug)]
pub struct Network<B: Backend> {
    embedding: Linear<B>,
    attention: MultiHeadAttention<B>,
    pair: Mlp<B>,
    gru: Gru<B>,
    ratios: Mlp<B>,
    hits: Mlp<B>,
}

/// Each tensor has a row for each set.
pub struct Output<B: Backend> {
    /// The columns compare cost and predicted time with those without new indexes. `latency` starts from these ratios.
    pub log_ratios: Tensor<B, 2>,
    /// Each index has the logit of the probability that the plan uses it.
    pub hits: Tensor<B, 2>,
}

impl<B: Backend> Network<B> {
    pub fn new(device: &B::Device) -> Self {
        Self {
            embedding: LinearConfig::new(TOKEN_WIDTH, WIDTH).init(device),
            attention: MultiHeadAttentionConfig::new(WIDTH, HEADS).with_dropout(0.0).init(device),
            pair: Mlp::new(&[PAIR_WIDTH + WIDTH, 2 * WIDTH, 2 * WIDTH, WIDTH], device),
            gru: GruConfig::new(WIDTH, WIDTH, true).init(device),
            ratios: Mlp::new(&[2 * WIDTH, 2 * WIDTH, 2], device),
            hits: Mlp::new(&[3 * WIDTH, WIDTH, 1], device),
        }
    }

    /// Encodes each statement from its row of tokens.
    pub fn statements(&self, tokens: Tensor<B, 2>) -> Tensor<B, 2> {
        let count = tokens.dims()[0];
        let embedded =
            self.embedding.forward(tokens.reshape([count * TOKENS, TOKEN_WIDTH])).reshape([count, TOKENS, WIDTH]);
        let attended = self.attention.forward(MhaInput::self_attn(embedded.clone())).context;
        (embedded + attended).sum_dim(1).reshape([count, WIDTH])
    }

    /// Encodes each pair of a statement and an index, from its features and its row of `statements`.
    pub fn pairs(&self, features: Tensor<B, 2>, statements: Tensor<B, 2>) -> Tensor<B, 2> {
        self.pair.forward(Tensor::cat(vec![features, statements], 1))
    }

    /// Makes a prediction for each set, which is `length` consecutive rows of `pairs`.
    pub fn sets(&self, pairs: Tensor<B, 2>, length: usize) -> Output<B> {
        let count = pairs.dims()[0] / length;
        let steps = pairs.reshape([count, length, WIDTH]);
        let last = self.gru.forward(steps.clone(), None).narrow(1, length - 1, 1);
        let summary = Tensor::cat(vec![last, steps.clone().max_dim(1)], 2);
        let beside = Tensor::cat(vec![steps, summary.clone().repeat_dim(1, length)], 2);
        // The logits are shifted so that an untrained network predicts no change.
        let [least, most] = LOG_RATIOS;
        let logits = self.ratios.forward(summary.reshape([count, 2 * WIDTH])) + (-least / most).ln();
        Output {
            log_ratios: sigmoid(logits) * (most - least) + least,
            hits: self.hits.forward(beside.reshape([count * length, 3 * WIDTH])).reshape([count, length]),
        }
    }
}

impl<B: Backend> Output<B> {
    /// `hits` are ones and zeros.
    pub fn loss(self, log_ratios: Tensor<B, 2>, hits: Tensor<B, 2>) -> Tensor<B, 1> {
        let in_hits = (self.hits.clone() * (-hits + 1.0) - log_sigmoid(self.hits)).mean();
        error_in_ratios(self.log_ratios, log_ratios) + in_hits
    }
}

/// Both arguments are logarithms of ratios.
pub fn error_in_ratios<B: Backend>(predicted: Tensor<B, 2>, actual: Tensor<B, 2>) -> Tensor<B, 1> {
    let actual = actual.clamp(LOG_RATIOS[0], LOG_RATIOS[1]);
    let ratio = |log: Tensor<B, 2>| log.clamp_max(WORST_RATIO.ln()).exp();
    (ratio(predicted.clone()) - ratio(actual.clone())).abs().mean() + (predicted - actual).abs().mean() * LOG_WEIGHT
}
