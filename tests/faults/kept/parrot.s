# A firmware that is the whole guest, so that a kept memory holds nobody else's program.
# It keeps all that its serial port receives in RAM, and repeats all of that after each line.

        .set DATA, 0x3f8
        .set STATUS, DATA + 5
        .set HAS_BYTE, 0x01
        .set HAS_ROOM, 0x20
        .set HEARD, 0x1000

        .code16
        # As large as SeaBIOS, since QEMU loads a state only over a firmware of the same size.
        .org 0x3ff00
start:  mov $HEARD, %di

listen: mov $STATUS, %dx
        in %dx, %al
        test $HAS_BYTE, %al
        jz listen
        mov $DATA, %dx
        in %dx, %al
        stosb
        cmp $'\n', %al
        jne listen

        mov $HEARD, %si
repeat: mov $STATUS, %dx
        in %dx, %al
        test $HAS_ROOM, %al
        jz repeat
        mov $DATA, %dx
        lodsb
        out %al, %dx
        cmp %di, %si
        jne repeat
        jmp listen

        # The CPU's first instruction.
        .org 0x3fff0
        jmp start
        .org 0x40000
