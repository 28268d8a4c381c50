//! Trains what the server sends on standard input, and answers with checkpoints on standard output.
//!
//! The trainer is a separate program because a server process that dies of a signal restarts the whole server, and
//! neither a GPU driver's fault nor the out-of-memory killer can be caught.

mod benchmark;
mod transfers;
mod weights;

use std::io::{stdin, stdout};
use std::process::{ExitCode, exit};

use burn::tensor::backend::AutodiffBackend;
use neural::device::{self, DevicePreference, Work};
use neural::job::{self, Checkpoint, Job, Subject};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const LOWEST_PRIORITY: i32 = 19;
const MOST_BYTES: u64 = 2 << 30;

struct TrainingRun(Job);

impl Work for TrainingRun {
    type Output = Option<()>;

    fn run<B: AutodiffBackend>(self, device: B::Device, place: String) -> Option<()> {
        // A GPU's driver reserves far more memory than it uses, so only training on the CPU is limited.
        if place != "cuda" {
            let limit = getrlimit(Resource::Data).current.map_or(MOST_BYTES, |bytes| bytes.min(MOST_BYTES));
            setrlimit(Resource::Data, Rlimit { current: Some(limit), maximum: Some(limit) }).ok()?;
        }
        let subject = self.0.start.subject;
        let report = &mut |round, state| {
            job::send(&mut stdout(), &Checkpoint { subject, round, state, place: place.clone() })
                .unwrap_or_else(|_| exit(0));
        };
        match subject {
            Subject::Indexes => learning::training::train::<B>(&self.0, &device, report),
            Subject::Table(..) => approx::training::train::<B>(&self.0, &device, report),
            Subject::Channel(_) => schedule::training::train::<B>(&self.0, &device, report),
        }
    }
}

fn main() -> ExitCode {
    let outcome =
        match std::env::args().nth(1).as_deref() {
            Some("train") => train(),
            Some("benchmark") => {
                [DevicePreference::Cpu, DevicePreference::Cuda]
                    .into_iter()
                    .for_each(|preference| device::run(preference, benchmark::Benchmark(preference)));
                Ok(())
            }
            Some("transfers") => transfers(),
            Some("weights") if let [_, _, timings, output] = &std::env::args().collect::<Vec<_>>()[..] => {
                weights::train(timings.as_ref(), output.as_ref())
            }
            _ => Err("usage: stis-trainer benchmark, stis-trainer transfers SEED, or stis-trainer weights FOLDER FILE"
                .into()),
        };
    if let Err(cause) = outcome {
        eprintln!("stis-trainer: {cause}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn transfers() -> Result<(), Box<dyn std::error::Error>> {
    let seed = std::env::args().nth(2).map_or(Ok(0), |seed| seed.parse())?;
    Ok(transfers::compare(seed).ok_or("training diverged")?)
}

fn train() -> Result<(), Box<dyn std::error::Error>> {
    rustix::process::setpriority_process(None, LOWEST_PRIORITY)?;
    // When memory runs out, the kernel should kill this process and not the server. Only Linux has the file.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let job: Job = job::receive(&mut stdin())?;
    // The pipe closes however the parent ends. A postmaster that adopts this process must see it exit with status 0.
    std::thread::spawn(|| {
        drop(std::io::copy(&mut stdin(), &mut std::io::sink()));
        exit(0)
    });
    Ok(device::run(job.device, TrainingRun(job)).ok_or("training diverged, or had nothing to learn from")?)
}
