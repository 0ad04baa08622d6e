# shellcheck shell=bash disable=SC2154 # main.sh sets the variables
# The systemd user service.

unit_folder=$(absolute_path "${XDG_CONFIG_HOME:-$HOME/.config}" "$PWD")/systemd/user
unit_file=$unit_folder/lucebox.service
environment_file=$unit_folder/lucebox.env

no_such_unit=4 # This is an exit status of `systemctl status`.

has_systemd() { systemctl --user show-environment >/dev/null 2>&1; }

has_unit() { [[ -f $unit_file ]] && has_systemd; }

require_systemd() {
    has_systemd ||
        die "there is no user systemd here: run 'lucebox serve' under tmux or your own supervisor"
}

require_unit() {
    require_systemd
    [[ -f $unit_file ]] || die "the service is not installed: run 'lucebox install'"
}

unit_quoted() {
    local arg
    for arg; do
        printf ' "%s"' "$(sed 's/[\\"]/\\&/g; s/%/%%/g' <<<"$arg")"
    done | cut -c2-
}

# EnvironmentFile takes no quotes, but it expands specifiers and wildcards.
unit_pattern() { sed 's/[][\\*?]/\\&/g; s/%/%%/g' <<<"$1"; }

# The unit holds no setting, because that would override later edits of config.toml.
unit_text() {
    local type=notify stop_seconds=45 name docker # A native server asks for more if it needs it.
    if [[ $(lowercase_setting runtime native) == docker ]]; then
        name=$(config_value container)
        docker=$(unit_quoted "$(command -v docker)")
        type="exec"$'\n'"ExecStop=-$docker stop ${name:-lucebox}"
        stop_seconds=infinity # The container has a timeout of its own, which follows the settings.
    fi
    cat <<EOF
[Unit]
Description=lucebox, a local LLM server

[Service]
Type=$type
ExecStart=$(unit_quoted "${cli[@]}") serve
Environment=$(unit_quoted "PATH=$(search_path "$PATH")" "LUCEBOX_HOME=$home")
EnvironmentFile=$(unit_pattern "$environment_file")
# A first start may download and quantise a model.
TimeoutStartSec=infinity
TimeoutStopSec=$stop_seconds
KillMode=mixed
Restart=on-failure
RestartSec=10

[Install]
WantedBy=default.target
EOF
}

# Others can read a unit, on disk and through systemctl, so the variables have a file of their own.
write_environment_file() {
    local partial name value special
    partial=$(mktemp "$environment_file.XXXXXX") # The file has mode 0600 from the start.
    {
        echo "# Written by 'lucebox install', from its shell. Settings belong in config.toml."
        for name in $(service_variables); do
            value=$(service_value "$name")
            for special in \\ \" \` \$; do value=${value//"$special"/\\$special}; done
            printf '%s="%s"\n' "$name" "$value"
        done
    } >"$partial"
    mv "$partial" "$environment_file"
}

# is_saved NAME VALUE: succeeds if config.toml has the same value.
is_saved() {
    local value saved
    if [[ -n $(path_kind "$1") ]]; then
        value=$(anchor_path "$1" "$2")
        saved=$(config_path_value "$1")
        [[ ${value%/} == "${saved%/}" || $value -ef $(absolute_path "$saved" /) ]]
    elif [[ $1 == runtime ]]; then
        [[ $(lowercase_setting runtime "") == "$(config_value runtime | tr '[:upper:]' '[:lower:]')" ]]
    else
        [[ $2 == "$(config_value "$1")" ]]
    fi
}

# The service takes its settings from config.toml alone. If these are not saved, it would run
# something other than what was installed.
refuse_unsaved_settings() {
    local name variable
    for name in runtime model models draft; do
        variable=$(variable_for "$name")
        if [[ -z $variable ]] || is_saved "$name" "${!variable}"; then continue; fi
        die "the service would not see the $name that $variable sets:" \
            "unset it, or run 'lucebox config set $name $(printf %q "${!variable}")'"
    done
}

warn_of_unsaved_settings() {
    local variable name unsaved=()
    for variable in $(compgen -e); do
        if ! is_setting_variable "$variable" || [[ -z ${!variable} ]]; then continue; fi
        name=$(setting_of "$variable")
        if ! is_saved "$name" "${!variable}"; then unsaved+=("$variable"); fi
    done
    if ((${#unsaved[@]})); then
        warn "the service takes its settings from config.toml, and not from ${unsaved[*]}:" \
            "save what it needs with 'lucebox config set'"
    fi
}

warn_of_relative_checkpoints() {
    local name value
    for name in model mmproj draft prefill_drafter; do
        value=$(config_value "$name")
        if [[ $(anchor_path "$name" "$value") == "$value" || $value == /* ]]; then continue; fi
        if [[ -e $(without_quant "$(checkpoint_folder "$name")/$value") ]]; then continue; fi
        warn "the service does not start in this folder, where the $name $value lies:" \
            "run 'lucebox config set $name $(printf %q "$value")' here to save its whole path"
    done
}

install_service() {
    local kept next=start
    require_systemd
    [[ -f $config ]] || "${cli[@]}" configure
    refuse_unsaved_settings
    warn_of_unsaved_settings
    warn_of_relative_checkpoints
    "${cli[@]}" download-models >/dev/null

    if [[ -f $unit_file ]]; then next=restart; fi
    mkdir -p "$unit_folder"
    write_environment_file
    unit_text >"$unit_file.partial"
    mv "$unit_file.partial" "$unit_file"
    systemctl --user daemon-reload
    systemctl --user enable lucebox

    kept=$(service_variables)
    if [[ -n $kept ]]; then echo "Kept from this shell, in $environment_file: ${kept//$'\n'/ }"; fi
    echo "Installed $unit_file. Next: lucebox $next"
    if [[ $(loginctl show-user "$(id -un)" --property=Linger 2>/dev/null) != Linger=yes ]]; then
        warn "it runs only while you are logged in, until you run:" \
            "sudo loginctl enable-linger $(id -un)"
    fi
}

uninstall_service() {
    require_unit
    systemctl --user disable --now lucebox
    rm -f "$unit_file" "$environment_file" "$environment_file".??????
    systemctl --user daemon-reload
    echo "Removed $unit_file and its variables. The config and the models stay."
}

control_service() {
    require_unit
    exec systemctl --user --no-pager "$1" lucebox
}

stop_service() {
    has_unit || die "no service is installed: Ctrl-C stops 'lucebox serve'," \
        "and 'lucebox stop MODEL' unloads a model"
    control_service stop
}

show_service_status() {
    has_unit || exit "$no_such_unit"
    control_service status
}

# The exit status is the service's if that is installed, as it is in Python's `status`.
show_status_in_docker() {
    local status=0
    has_unit || run_cli_in_image status
    (control_service status) || status=$?
    (run_cli_in_image status) || true
    exit "$status"
}

show_logs() {
    require_systemd
    exec journalctl --user --unit lucebox --lines 200 "$@"
}

unit_property() { systemctl --user show lucebox --value --property "$1"; }

start_service() {
    local watch_seconds=0
    require_unit
    echo "Starting; 'lucebox logs -f' shows how far it is." >&2
    # A native start returns when the model is loaded. A container is watched for early failure.
    if [[ $(unit_property Type) != notify ]]; then watch_seconds=10; fi
    if systemctl --user "$1" lucebox && sleep "$watch_seconds" &&
        [[ $(unit_property ActiveState) == active ]]; then
        echo "Started. $(unit_property StatusText)"
        return
    fi
    systemctl --user stop lucebox || true # Otherwise it would fail again every ten seconds.
    journalctl --user --unit lucebox --lines 30 --no-pager >&2 || true
    die "the service did not start"
}
