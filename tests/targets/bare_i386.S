/* A 32-bit program that says "ready" and waits. */
    .globl _start
_start:
    mov $4, %eax
    mov $1, %ebx
    mov $greeting, %ecx
    mov $6, %edx
    int $0x80
1:  mov $29, %eax
    int $0x80
    jmp 1b
greeting:
    .ascii "ready\n"
