//! The kubectl plugin.

fn main() -> std::process::ExitCode {
    lb_plugin::kubectl::main()
}
